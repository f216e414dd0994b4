"""django-oscar. Every change goes through Oscar's own dashboard and basket forms."""

import random
from itertools import count

import pytest

from cachelayer_conformance.races import eventually
from tests.apps.sites import is_hit, new_browser, texts

PACKAGE = "oscar_site"
ABOUT = "/pages/about/"
"""A page in Oscar's layout that has no form with a CSRF token. It shows the visitor's basket."""

_unused_books = count(1)


class Book:
    def __init__(self):
        self.id = next(_unused_books)
        self.title = f"Book {self.id}"
        self.page, self.card = f"/catalogue/book-{self.id}_{self.id}/", f"/api/products/{self.id}/"


def log_in(site):
    browser = site.visitor()
    credentials = {"login-username": "staff@example.org", "login-password": "password", "login_submit": "1"}
    browser.submit("/accounts/login/", "#login_form", credentials)
    return browser


def edit(manager, book, **changes):
    names = {"price": "stockrecords-0-price", "stock": "stockrecords-0-num_in_stock"}
    changes = {names.get(name, name): value for name, value in changes.items()}
    manager.submit(f"/dashboard/catalogue/products/{book.id}/", "form.wysiwyg", changes)


def buy(shopper, book, quantity=1):
    shopper.submit(book.page, "#add_to_basket_form", {"quantity": quantity})
    shopper.get("/basket/").raise_for_status()  # Shows Oscar's message. A page with a message isn't stored.


def set_quantity(shopper, quantity):
    shopper.submit("/basket/", "#basket_formset", {"form-0-quantity": quantity})
    shopper.get("/basket/").raise_for_status()


def basket_total(page):
    return texts(page, ".basket-mini")[0].split()[2]


@pytest.fixture
def manager(site):
    return log_in(site)


@pytest.fixture
def book():
    return Book()


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"title": "Second edition"}, {"title": "Second edition"}),
        ({"price": "12.50"}, {"price": "12.50"}),
        ({"stock": "0"}, {"available": False}),
    ],
    ids=["title", "price", "stock"],
)
def test_changing_a_product(site, manager, book, changes, shown):
    before = site.visitor().cached(book.card).json()
    assert before == {"title": book.title, "price": "10.00", "available": True}
    assert is_hit(site.visitor().get(book.card))
    edit(manager, book, **changes)
    assert site.visitor().get(book.card).json() == before | shown


def test_only_triggers_keep_the_other_products(site, manager, book):
    visitor = site.visitor()
    visitor.cached(book.card)
    edit(manager, Book(), price="12.50")
    assert is_hit(visitor.get(book.card)) == site.has_triggers


def test_oscars_product_page_is_fresh_and_each_visitor_can_use_its_form(site, manager, book):
    for price in ("11.00", "12.00"):
        edit(manager, book, price=price)
        shopper = site.visitor()
        assert texts(shopper.get(book.page), ".product_main .price_color") == [f"£{price}"]
        buy(shopper, book)
        assert shopper.get("/api/basket/").json()["total"] == price


def test_changing_a_basket(site, book):
    shopper, second = site.visitor(), Book()
    for change, lines, total in [
        (lambda: buy(shopper, book), {book.title: 1}, "10.00"),
        (lambda: set_quantity(shopper, 3), {book.title: 3}, "30.00"),
        (lambda: buy(shopper, second), {book.title: 3, second.title: 1}, "40.00"),
        (lambda: set_quantity(shopper, 0), {second.title: 1}, "10.00"),
    ]:
        shopper.cached("/api/basket/"), shopper.cached(ABOUT)
        change()
        assert shopper.get("/api/basket/").json() == {"lines": lines, "total": total}
        assert basket_total(shopper.get(ABOUT)) == f"£{total}"


def test_shoppers_see_only_their_own_baskets(site, book):
    shoppers = {"£10.00": site.visitor(), "£20.00": site.visitor(), "£0.00": site.visitor()}
    buy(shoppers["£10.00"], book, 1), buy(shoppers["£20.00"], book, 2)
    assert [basket_total(shopper.cached(ABOUT)) for shopper in shoppers.values()] == list(shoppers)


def test_only_triggers_keep_the_other_baskets(site, book):
    shopper = site.visitor()
    buy(shopper, book)
    shopper.cached(ABOUT)
    buy(site.visitor(), book)
    assert is_hit(shopper.get(ABOUT)) == site.has_triggers


def test_a_new_price_shows_in_a_basket(site, manager, book):
    shopper = site.visitor()
    buy(shopper, book, 2)
    assert basket_total(shopper.cached(ABOUT)) == "£20.00"
    edit(manager, book, price="7.00")
    assert basket_total(shopper.get(ABOUT)) == "£14.00"


def test_visitors_get_the_current_prices_while_a_manager_works(site, manager, report_hits):
    chance, visitor, hits = random.Random(0), site.visitor(), []
    prices = {Book(): "10.00" for _ in range(10)}
    for book in prices:
        visitor.cached(book.card)
    for step in range(1, 301):
        book = chance.choice(list(prices))
        if step % 20 == 0:
            prices[book] = f"{step}.00"
            edit(manager, book, price=prices[book])
        else:
            card = visitor.get(book.card)
            assert card.json()["price"] == prices[book]
            hits.append(is_hit(card))
    assert any(hits)
    report_hits("ten products, one new price in 20 requests", hits)


def check_that_plain_sql_shows(site, book):
    shopper = site.visitor()
    buy(shopper, book)
    shopper.cached(book.card), shopper.cached(ABOUT)
    site.sql("UPDATE partner_stockrecord SET price = 8 WHERE product_id = %s", book.id)
    eventually(lambda: shopper.get(book.card).json()["price"] == "8.00")
    eventually(lambda: basket_total(shopper.get(ABOUT)) == "£8.00")

    shopper.cached(book.card)
    site.sql("UPDATE catalogue_product SET title = 'Imported' WHERE id = %s", book.id)
    eventually(lambda: shopper.get(book.card).json()["title"] == "Imported")


def test_another_programs_sql_shows(site_with_triggers, book):
    check_that_plain_sql_shows(site_with_triggers, book)


def test_triggers_survive_an_upgrade_of_oscar(new_site, book):
    """The later migrations add, alter, rename and drop columns, among them the price's."""
    with new_site() as site:
        site.manage("migrate", "partner", "0001")
        site.install_triggers()
        site.manage("migrate")
        site.seed()
        check_that_plain_sql_shows(site.serve(), book)


def test_the_middleware_gives_new_visitors_hits(whole_site, report_hits):
    chance, hits = random.Random(0), []
    paths = ["/catalogue/", "/catalogue/category/books_1/", *(Book().page for _ in range(6))]
    for _ in range(1000):
        page = new_browser(whole_site, chance).get(chance.choice(paths)).raise_for_status()
        assert basket_total(page) == "£0.00"
        hits.append(is_hit(page))
    report_hits("eight pages with forms, from a cold cache", hits)
    assert sum(hits) >= 0.95 * len(hits)


def test_under_the_middleware_forms_post_and_baskets_stay_apart(whole_site, book):
    chance = random.Random(1)
    whole_site.visitor().cached(book.page)
    shoppers = {f"£{quantity * 10}.00": new_browser(whole_site, chance) for quantity in range(4)}
    shoppers["£40.00"] = log_in(whole_site)
    for quantity, shopper in enumerate(shoppers.values()):
        shopper.headers.pop("Referer", None)  # The product page reads it.
        assert is_hit(shopper.get(book.page)) or quantity == 4
        if quantity:
            buy(shopper, book, quantity)
    for path in (book.page, "/catalogue/") * 3:
        pages = [shopper.get(path) for shopper in shoppers.values()]
        assert list(map(basket_total, pages)) == list(shoppers)
        assert ["/accounts/logout/" in page.text for page in pages] == [False] * 4 + [True]
    assert shoppers["£40.00"].get("/dashboard/").status_code == 200
    assert shoppers["£0.00"].get("/dashboard/").status_code == 302

    edit(shoppers["£40.00"], book, price="7.00")
    assert texts(whole_site.visitor().get(book.page), ".product_main .price_color") == ["£7.00"]
