"""The page of `compare`, in a real browser."""

import time

import pytest
import soundfile

from tests.support.corpora import speak, write_rows
from tests.support.harness import command

MARKUP = "</script><img src=x onerror=document.title='ran'><b>"
HEBREW = "אחת שתיים שלוש"
PLAY = "async audio => { await audio.play(); return audio.duration }"


def write_page(folder, count, *options):
    """Clip n has n % 4 errors in the first system, and the second gets only every fifth clip wrong."""
    soundfile.write(folder / "a #1.wav", speak("abcd"), 16000)
    rows = [{"id": f"u{n}", "text": f"one two three w{n}", "line": ["phone", MARKUP][n % 2]} for n in range(count)]
    old = [" ".join(["x"] * (n % 4) + row["text"].split()[n % 4 :]) for n, row in enumerate(rows)]
    new = [row["text"].replace("two", "two and" if n % 5 == 0 else "two") for n, row in enumerate(rows)]
    rows += [{"id": "hebrew", "text": HEBREW}, {"id": MARKUP, "text": "a b c d e f"}]
    old += ["אחת שלוש", "a b c d e f"]
    new += [HEBREW, f"u v w x y z {MARKUP}"]
    data = write_rows(folder / "test.jsonl", [row | {"audio": "a #1.wav"} for row in rows])
    systems = []
    for name, texts in (("<i>old", old), ("new", new)):
        systems.append(
            write_rows(folder / name, [{"id": r["id"], "text": t} for r, t in zip(rows, texts, strict=True)])
        )
    command("compare", *systems, "--on", data, "--by", "line", "--page", folder / "page.html", *options).succeeded()
    return folder / "page.html"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write_page(tmp_path_factory.mktemp("comparison"), 240)


def shown_ids(page):
    return [text.split(" · ")[0] for text in page.locator(".utterance small").all_inner_texts()]


def test_it_needs_no_network_and_keeps_text_as_text(page, written):
    requests = []
    errors = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.goto(written.as_uri())
    assert (requests, errors) == ([written.as_uri()], [])
    assert page.locator("img, b, i").count() == 0
    assert page.title() != "ran"
    assert shown_ids(page)[0] == MARKUP  # the most disagreement
    assert "<img" in page.locator(".alignment").first.inner_text()
    assert MARKUP in page.locator(".groups").inner_text()
    assert str(written.parent) not in written.read_text()
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_tables_and_clips_are_sorted_and_filtered(page, written):
    page.goto(written.as_uri())
    for expected in (["…/new", "…/<i>old"], ["…/<i>old", "…/new"]):
        page.locator("#models th", has_text="%").first.click()
        assert page.locator("#models td:nth-child(2)").all_inner_texts() == expected
    page.select_option("#order", label="what …/new mends")
    assert shown_ids(page)[:3] == ["u3", "u7", "u11"]
    page.select_option("#group", label="line phone")
    assert shown_ids(page)[:2] == ["u2", "u6"]
    assert page.inner_text("#count") == "120 of 242 clips."
    page.click("#more")
    assert len(shown_ids(page)) == 100
    page.fill("#search", "Two and three w1")
    assert sorted(shown_ids(page)) == sorted(f"u{n}" for n in [10, *range(100, 200, 10)])
    assert page.is_hidden("#more")


def test_right_to_left_text_starts_at_the_right_and_stays_aligned(page, written):
    page.goto(written.as_uri())
    page.fill("#search", "שתיים")
    columns = page.locator(".lines .unit:not(.key)")
    assert [text.split() for text in columns.all_inner_texts()] == [["אחת"] * 3, ["שתיים", "∅", "שתיים"], ["שלוש"] * 3]
    places = [columns.nth(place).bounding_box()["x"] for place in range(3)]
    assert places == sorted(places, reverse=True)


def test_clips_play_from_the_page_and_from_their_own_files(page, written):
    page.goto(written.as_uri())
    page.locator("h1").click()  # browsers play only after a gesture
    for words, start in (("u3", "data:"), ("u236", "file:")):
        page.fill("#search", words)
        audio = page.locator("audio").first
        assert audio.evaluate("audio => audio.src").startswith(start)
        assert 0.6 < audio.evaluate(PLAY) < 0.8


@pytest.mark.slow
def test_ten_thousand_clips_stay_quick(tmp_path, page):
    large = write_page(tmp_path, 10_000, "--no-audio")
    started = time.monotonic()
    page.goto(large.as_uri())
    page.select_option("#order", label="errors of …/<i>old")
    page.fill("#search", "w9999")
    assert shown_ids(page) == ["u9999"]
    assert time.monotonic() - started < 5
    assert page.locator("audio").count() == 0
