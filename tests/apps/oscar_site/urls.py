"""Two pages in Oscar's own templates, and two JSON views of its models."""

from django.apps import apps
from django.contrib.flatpages.views import flatpage
from django.core.cache import cache as django_cache
from django.http import JsonResponse
from django.urls import include, path, re_path
from oscar.core.loading import get_class, get_model

from cachelayer.web.django import cached_view

Product = get_model("catalogue", "Product")
Selector = get_class("partner.strategy", "Selector")
ProductDetailView = get_class("catalogue.views", "ProductDetailView")

cache = django_cache.cache


@cache.cached("1h")
def product_card(pk):
    product = Product.objects.get(pk=pk)
    offer = Selector().strategy().fetch_for_product(product)
    return {
        "title": product.get_title(),
        "price": str(offer.price.excl_tax),
        "available": offer.availability.is_available_to_buy,
    }


@cached_view(cache, "1h", public=True)
def card(request, pk):
    return JsonResponse(product_card(pk))


@cached_view(cache, "1h")
def basket(request):
    lines = {line.product.get_title(): line.quantity for line in request.basket.all_lines()}
    return JsonResponse({"lines": lines, "total": str(request.basket.total_excl_tax)})


urlpatterns = [
    path("api/products/<int:pk>/", card),
    path("api/basket/", basket),
    path("pages<path:url>", cached_view(cache, "1h")(flatpage)),
    re_path(
        r"^catalogue/(?P<product_slug>[\w-]*)_(?P<pk>\d+)/$",
        cached_view(cache, "1h")(ProductDetailView.as_view()),
    ),
    path("", include(apps.get_app_config("oscar").urls[0])),
]
