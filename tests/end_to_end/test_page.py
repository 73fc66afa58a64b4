"""The page, driven in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from paceline_workers.learning.folder import Progress
from tests.cluster.cutting import cutting_proxy
from tests.cluster.harness import Server
from tests.cluster.scripted import Scripted
from tests.end_to_end.browser import open_page
from tests.support import SMOL

HTML = "Repeat this: <img src=x onerror='document.title=1'><script>document.title=2</script>"


@pytest.mark.download
def test_the_page():
    expect.set_options(timeout=60_000)
    with open_page() as page, Server("sesame", model=SMOL, max_model_len=1024) as server:
        fetched, faults = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", faults.append)
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator("#model")).to_have_text(SMOL)

        page.get_by_label("Message").fill(HTML)
        page.get_by_label("Mode").select_option("tree")
        page.get_by_label("Budget").fill("7")
        page.get_by_label("Tokens").fill("40")
        page.get_by_label("Message").press("Enter")
        expect(page.locator("#tree svg")).to_be_visible()
        body = {"messages": [{"role": "user", "content": HTML}], "temperature": 0, "max_tokens": 40}
        body["speculation"] = {"mode": "tree", "budget": 7, "trace": True}
        reply = server.http.post("/v1/chat/completions", json=body, headers={"x-api-key": "sesame"})
        text, summary = (
            reply.json()["choices"][0]["message"]["content"],
            reply.json()["speculation"],
        )
        assert "<" in text
        assert page.locator(".user").text_content() == HTML
        assert page.locator(".text").text_content() == text
        assert page.locator("main img, main script").count() == 0
        assert page.locator(".text .drafted").count() == summary["accepted"] > 0

        page.locator(".text .token").nth(1).click()
        for verified in summary["trace"][:3]:
            assert page.locator(".node.drafted").count() == verified["accepted"]
            assert page.locator(".node").count() == len(verified["tokens"]) + 2
            assert page.locator(".current").count() == verified["accepted"] + 1
            page.get_by_label("Next round").click()
        expect(page.locator(".key.tree")).to_have_text(f"tree {2 * summary['rounds']}")

        replicas = server.http.get("/v1/cluster", headers={"x-api-key": "sesame"}).json()
        replicas["targets"][0]["learning"] = dict(Progress(replies=9, step=1, steps=4, serving=2))
        page.route("**/v1/cluster", lambda route: route.fulfill(json=replicas))
        learning = "9 replies · cycle 1, step 1 of 4 · 0 promotions · 2.00 tokens a round"
        expect(page.locator(".replica").last).to_contain_text(learning)

        page.get_by_role("button", name="New chat").click()
        page.get_by_label("Temperature").fill("0.7")
        page.get_by_label("Message").fill("Count to ten.")
        page.get_by_role("button", name="Race").click()
        expect(page.locator(".verdict")).to_have_text(re.compile("The same text"))
        assert page.locator(".lane").first.locator(".drafted").count() == 0

        page.get_by_label("Message").fill(too_long := "Again. " * 5000 + "Again.")
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("alert")).to_contain_text("prompt is too long")
        expect(page.get_by_label("Message")).to_have_value(too_long)
        assert (page.title(), faults) == ("Paceline", [])
        assert [url for url in fetched if not url.startswith(server.url)] == []


def ask(page, **fields):
    page.get_by_role("button", name="New chat").click()
    for label, value in ({"Message": "Hi"} | fields).items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#tree svg")).to_be_visible(timeout=60_000)


def test_how_replies_end_and_that_a_broken_one_is_resumed():
    text = "The quick brown fox jumps over the lazy dog. " * 3
    with open_page() as page, Scripted(Server, "plain") as server, server.saying(text):
        page.goto(server.url)
        page.get_by_label("Mode").select_option("chain")
        ask(page, Budget="40")
        assert page.locator(".text").text_content() == text
        assert page.locator(".notice").count() == 0
        panel, accepted = page.locator("#tree").bounding_box(), page.locator(".node").all()
        assert len(accepted) == 42
        for box in (node.bounding_box() for node in accepted):
            for start, size in (("x", "width"), ("y", "height")):
                assert panel[start] < box[start] < panel[start] + panel[size] - box[size]

        ask(page, Tokens="9")
        expect(page.locator(".notice")).to_have_text("Cut off at the limit in Tokens.")

        with cutting_proxy(server) as (url, asked):
            page.goto(url)
            page.get_by_label("Mode").select_option("off")
            ask(page, Tokens="")
        assert page.locator(".text").text_content() == text
        assert asked[0] is None
        assert asked[1] == asked[2] != asked[3]
