from django.db import migrations, models


class Migration(migrations.Migration):
    # An old state of Wagtail, so that a test can install triggers there and then upgrade.
    dependencies = (("wagtailcore", "0040_page_draft_title"),)

    operations = (
        migrations.CreateModel(
            name="Article",
            bases=("wagtailcore.page",),
            fields=[
                (
                    "page_ptr",
                    models.OneToOneField(
                        "wagtailcore.page",
                        models.CASCADE,
                        auto_created=True,
                        parent_link=True,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("body", models.TextField(blank=True)),
            ],
        ),
    )
