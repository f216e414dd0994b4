"""A manager, a page of text, and enough books for each test to have its own."""

from django.contrib.auth.models import User
from django.contrib.flatpages.models import FlatPage
from oscar.core.loading import get_model
from oscar.test.factories import create_product


def seed():
    User.objects.create_superuser("staff", "staff@example.org", "password")
    FlatPage.objects.create(url="/about/", title="About", content="We sell books.").sites.add(1)
    category = get_model("catalogue", "Category").add_root(name="Books")
    for number in range(1, 61):
        book = create_product(
            upc=f"book-{number}", title=f"Book {number}", partner_name="Press", price=10, num_in_stock=100
        )
        book.categories.add(category)
