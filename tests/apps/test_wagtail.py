"""Wagtail with its page view cached. Every edit goes through Wagtail's own admin."""

import random
import re
from uuid import uuid4

import pytest

from cachelayer_conformance.races import eventually
from tests.apps.sites import html, is_hit, new_browser, texts

PACKAGE = "wagtail_site"
HOME = 3
PUBLISH = {"action-publish": "action-publish"}


class Editor:
    def __init__(self, site):
        self.browser = site.visitor()
        self.browser.submit("/admin/login/", "form", {"username": "staff", "password": "password"})

    def draft(self, parent, title, slug):
        path = f"/admin/pages/add/wagtail_site/article/{parent}/"
        response = self.browser.submit(path, "#page-edit-form", {"title": title, "slug": slug})
        return int(re.search(r"\d+", response.headers["location"])[0])

    def add(self, parent, title, slug, **fields):
        page = self.draft(parent, title, slug)
        self.publish(page, **fields)
        return page

    def save_draft(self, page, **fields):
        self.browser.submit(f"/admin/pages/{page}/edit/", "#page-edit-form", fields)

    def publish(self, page, **fields):
        self.save_draft(page, **fields, **PUBLISH)

    def confirm(self, page, action):
        self.browser.submit(f"/admin/pages/{page}/{action}/", f"form[action$='/{action}/']")

    def set_privacy(self, page, kind, **fields):
        fields |= {"restriction_type": kind, "csrfmiddlewaretoken": self.browser.cookies["csrftoken"]}
        self.browser.post(f"/admin/pages/{page}/privacy/", data=fields).raise_for_status()


class Section:
    """A page below the home page, with one story below it."""

    def __init__(self, editor):
        self.slug = uuid4().hex
        self.id = editor.add(HOME, "Harbour", self.slug)
        self.story = editor.add(self.id, "New crane", "crane", body="It is blue.")
        self.path, self.story_path = f"/{self.slug}/", f"/{self.slug}/crane/"


@pytest.fixture
def editor(site):
    return Editor(site)


@pytest.fixture
def section(editor):
    return Section(editor)


@pytest.fixture
def visitor(site):
    return site.visitor()


def links(page, within):
    return {link["href"]: link.text for link in html(page).select(f"{within} a")}


def test_visitors_share_a_page(site, section, visitor):
    page = visitor.cached(section.story_path)
    assert texts(page, "h1, p") == ["New crane", "It is blue."]
    others = [site.visitor().get(section.story_path) for _ in range(6)]
    assert [(is_hit(other), other.text) for other in others] == [(True, page.text)] * 6


def test_publishing_a_new_page(editor, section, visitor):
    page, path = editor.draft(section.id, "New ferry", "ferry"), f"{section.path}ferry/"
    assert visitor.get(path).status_code == 404
    assert path not in links(visitor.cached(section.path), "ul")
    editor.publish(page)
    assert links(visitor.get(section.path), "ul")[path] == "New ferry"
    assert texts(visitor.get(path), "h1") == ["New ferry"]


def test_an_edit_shows_when_it_is_published(editor, section, visitor):
    editor.save_draft(section.story, body="It is red.")
    assert texts(visitor.cached(section.story_path), "p") == ["It is blue."]
    editor.publish(section.story)
    assert texts(visitor.get(section.story_path), "p") == ["It is red."]


@pytest.mark.parametrize("action", ["unpublish", "delete"])
def test_taking_a_page_down(editor, section, visitor, action):
    assert visitor.cached(section.story_path).status_code == 200
    assert section.story_path in links(visitor.cached(section.path), "ul")
    editor.confirm(section.story, action)
    assert visitor.get(section.story_path).status_code == 404
    assert links(visitor.get(section.path), "ul") == {}


def test_a_new_title_shows_on_the_page_and_in_its_parents_listing(editor, section, visitor):
    visitor.cached(section.story_path), visitor.cached(section.path)
    editor.publish(section.story, title="Old crane")
    assert texts(visitor.get(section.story_path), "h1") == ["Old crane"]
    assert links(visitor.get(section.path), "ul") == {section.story_path: "Old crane"}


def test_a_new_slug_moves_the_page_and_its_children(editor, section, visitor):
    visitor.cached(section.story_path), visitor.cached(section.path), visitor.cached("/")
    editor.publish(section.id, slug=f"{section.slug}-port")
    moved = f"/{section.slug}-port/"
    old = visitor.get(section.story_path)
    assert (old.status_code, old.headers.get("location")) == (301, f"{moved}crane/")
    assert links(visitor.get(moved), "ul") == {f"{moved}crane/": "New crane"}
    assert links(visitor.get("/"), "ul").keys() & {section.path, moved} == {moved}


def test_the_menu_of_another_page_follows(editor, section, visitor):
    other = Section(editor)
    for changes, path, title in [
        ({"show_in_menus": "on"}, other.path, "Harbour"),
        ({"title": "Airport"}, other.path, "Airport"),
        ({"slug": f"{other.slug}-air"}, f"/{other.slug}-air/", "Airport"),
    ]:
        assert links(visitor.cached(section.story_path), "nav").get(path) != title
        editor.publish(other.id, **changes)
        assert links(visitor.get(section.story_path), "nav")[path] == title


@pytest.mark.parametrize("restricted", ["story", "id"], ids=["the page", "its parent"])
def test_making_a_page_login_only(editor, section, visitor, restricted):
    assert visitor.cached(section.story_path).status_code == 200
    editor.set_privacy(getattr(section, restricted), "login")
    for _ in range(2):  # The second time, the editor's copy is in the cache.
        refused = visitor.get(section.story_path)
        assert refused.status_code == 302
        assert refused.headers["location"].startswith("/_util/login/")
        assert texts(editor.browser.get(section.story_path), "h1") == ["New crane"]
    editor.set_privacy(getattr(section, restricted), "none")
    assert visitor.get(section.story_path).status_code == 200


def test_a_login_only_page_leaves_its_parents_listing(editor, section, visitor):
    assert section.story_path in links(visitor.cached(section.path), "ul")
    editor.set_privacy(section.story, "login")
    assert links(visitor.get(section.path), "ul") == {}


def test_a_login_and_a_look_at_the_admin_cost_no_hits(site, section, visitor):
    visitor.cached(section.story_path)
    browser = Editor(site).browser
    for path in ("/admin/", f"/admin/pages/{section.id}/", f"/admin/pages/{section.story}/edit/"):
        browser.get(path).raise_for_status()
    assert is_hit(visitor.get(section.story_path))


def test_readers_get_the_published_text_while_an_editor_works(editor, section, visitor, report_hits):
    chance, hits = random.Random(0), []
    pages = {f"{section.path}s{n}/": editor.add(section.id, "Story", f"s{n}", body="0") for n in range(10)}
    published = dict.fromkeys(pages, "0")
    for path in pages:
        visitor.cached(path)
    for step in range(1, 301):
        path = chance.choice(list(pages))
        if step % 20 == 0:
            published[path] = str(step)
            editor.publish(pages[path], body=published[path])
        else:
            page = visitor.get(path)
            assert texts(page, "p") == [published[path]]
            hits.append(is_hit(page))
    assert any(hits)
    report_hits("ten pages, one publication in 20 requests", hits)


def check_that_plain_sql_shows(site):
    section, visitor = Section(Editor(site)), site.visitor()
    visitor.cached(section.story_path)
    site.sql("UPDATE wagtail_site_article SET body = 'Imported' WHERE page_ptr_id = %s", section.story)
    eventually(lambda: texts(visitor.get(section.story_path), "p") == ["Imported"])

    visitor.cached(section.path)
    site.sql("UPDATE wagtailcore_page SET title = 'Imported' WHERE id = %s", section.story)
    eventually(lambda: texts(visitor.get(section.path), "ul a") == ["Imported"])

    visitor.cached(section.story_path)
    site.sql(
        "INSERT INTO wagtailcore_pageviewrestriction (page_id, restriction_type, password)"
        " VALUES (%s, 'login', '')",
        section.story,
    )
    eventually(lambda: visitor.get(section.story_path).status_code == 302)


def test_another_programs_sql_shows(site_with_triggers):
    check_that_plain_sql_shows(site_with_triggers)


def test_triggers_survive_an_upgrade_of_wagtail(new_site):
    """The later migrations add, alter, rename and drop columns, and rewrite rows."""
    with new_site() as site:
        site.manage("migrate", "wagtail_site")
        site.install_triggers()
        site.manage("migrate")
        site.seed()
        check_that_plain_sql_shows(site.serve())


def test_the_middleware_gives_new_visitors_hits(whole_site, report_hits):
    chance, hits, editor = random.Random(0), [], Editor(whole_site)
    paths = [
        "/",
        *(path for each in (Section(editor), Section(editor)) for path in (each.path, each.story_path)),
    ]
    for _ in range(400):
        hits.append(is_hit(new_browser(whole_site, chance).get(chance.choice(paths)).raise_for_status()))
    report_hits("five pages, from a cold cache", hits)
    assert sum(hits) >= 0.95 * len(hits)


def test_under_the_middleware_private_pages_stay_private(whole_site):
    editor, stranger, friend = Editor(whole_site), whole_site.visitor(), whole_site.visitor()
    section = Section(editor)
    stranger.cached(section.story_path)
    editor.set_privacy(section.id, "login")
    for _ in range(3):
        assert "It is blue." in editor.browser.get(section.story_path).text
        assert stranger.get(section.story_path).status_code == 302
        assert stranger.get("/admin/").status_code == 302

    editor.set_privacy(section.id, "password", password="harbour")
    friend.submit(section.story_path, "form", {"password": "harbour"})
    for _ in range(3):
        assert "It is blue." in friend.get(section.story_path).text
        assert "It is blue." not in stranger.get(section.story_path).text
