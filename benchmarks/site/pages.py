"""The page that the sites serve, and the browser that asks for it."""

import random

CHROME = (
    "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36"
)
BROWSER = {
    "Host": "example.org",
    "User-Agent": CHROME,
    "Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8",
    "Accept-Encoding": "gzip, deflate, br, zstd",
    "Accept-Language": "en-US,en;q=0.9",
    "Sec-Ch-Ua": '"Chromium";v="140", "Not=A?Brand";v="24", "Google Chrome";v="140"',
    "Sec-Ch-Ua-Mobile": "?0",
    "Sec-Ch-Ua-Platform": '"Linux"',
    "Sec-Fetch-Dest": "document",
    "Sec-Fetch-Mode": "navigate",
    "Sec-Fetch-Site": "none",
    "Upgrade-Insecure-Requests": "1",
    "Cookie": "_ga=GA1.1.18273645.1767225600; _ga_AB12CD34=GS2.1.s1767225600; _fbp=fb.1.1767225600.9182736",
}
HIT = "cachelayer; hit"


def html(size):
    """A table of figures, which compresses about as well as a real page."""
    chance, rows = random.Random(0), b"<!doctype html><table>"
    while len(rows) < size:
        number, total = chance.randrange(10**5), chance.random() * 10**6
        rows += b'<tr><td><a href="/vendor/%d">Vendor %d</a></td><td>%.2f</td></tr>\n' % (
            number,
            number,
            total,
        )
    return rows[:size]


PAGE = html(10_000)
