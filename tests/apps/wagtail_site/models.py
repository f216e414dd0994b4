from django.db import models
from wagtail.admin.panels import FieldPanel
from wagtail.models import Page


class Article(Page):
    """Shows its text, the site's menu and its own children."""

    body = models.TextField(blank=True)

    content_panels = (*Page.content_panels, FieldPanel("body"))
