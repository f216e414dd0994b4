"""`{% load cachelayer %}`, which gives the `cached` tag."""

from django.template import Library

from cachelayer.web.django.fragments import CachedNode

register = Library()
register.tag("cached", CachedNode)
