"""An editor, and a home page in place of Wagtail's welcome page."""

from django.contrib.auth.models import User
from wagtail.models import Page, Site

from tests.apps.wagtail_site.models import Article


def seed():
    User.objects.create_superuser("staff", "staff@example.org", "password")
    home = Page.get_first_root_node().add_child(instance=Article(title="Home", slug="news"))
    site = Site.objects.get()
    site.hostname, site.root_page = "127.0.0.1", home
    site.save()
