"""The chat page, in a real browser."""

import json

import pytest

from kapitsa._engine.proposers import TARGET
from support.drafters import Scripted
from support.encoders import encoder
from support.llms import load
from support.serving import ASK, CHAT, serving, serving_models, started

HOSTILE = (
    "<img src=x onerror=document.title=1></div><script>document.title=2</script> &amp; $script "
    "[a](javascript:document.title=3) [b](data:text/html,x) <style>*{display:none}</style>"
)
MARKDOWN = [
    ("# A\n## *b*\n---", "<h2>A</h2><h3><em>b</em></h3><hr>"),
    (
        "**a *b* c** `*d*` ~~e~~",
        "<p><strong>a <em>b</em> c</strong> <code>*d*</code> <del>e</del></p>",
    ),
    ("a_b_c 2 * 3 * 4 \\*x\\* __init__", "<p>a_b_c 2 * 3 * 4 *x* __init__</p>"),
    ("***a***", "<p><strong><em>a</em></strong></p>"),
    (
        "a\n```py\n# <b>\n\n  x\n```\nb",
        "<p>a</p><pre><code># &lt;b&gt;\n\n  x</code></pre><p>b</p>",
    ),
    ("````\n```\nunclosed", "<pre><code>```\nunclosed</code></pre>"),
    (
        "3. a\n   - b\n\n4. c\n- d",
        '<ol><li value="3"><p>a</p><ul><li><p>b</p></li></ul></li><li value="4"><p>c</p></li></ol>'
        "<ul><li><p>d</p></li></ul>",
    ),
    ("9. a\n7. b", '<ol><li value="9"><p>a</p></li><li value="7"><p>b</p></li></ol>'),
    ("x**2 + y**2 = (a)*b*(c)", "<p>x**2 + y**2 = (a)*b*(c)</p>"),
    (r"\\host\.ssh", r"<p>\\host\.ssh</p>"),
    ("> a\n> b", "<blockquote><p>a\nb</p></blockquote>"),
    (
        "t\n| a | b |\n|:-|--:|\n| 1 \\| 2 | 3 |",
        "<p>t</p><table><tr><th>a</th><th>b</th></tr><tr><td>1 | 2</td><td>3</td></tr></table>",
    ),
    (
        '![a](https://x.example/"(b))',
        '<p><a href="https://x.example/&quot;(b)" title="https://x.example/&quot;(b)" '
        'target="_blank" rel="noopener noreferrer">a</a></p>',
    ),
]


def opened(browser, server, **look):
    browser.open(f"{server.url}/", **look)
    browser.wait_for("byId('model').value || byId('error').textContent")
    return browser


def send(page, text):
    page.type(text)
    page.press("Enter")


def finish(page):
    page.wait_for("byId('send').textContent == 'Send'")


def focused(page):
    return page.evaluate("document.activeElement.id || document.activeElement.localName")


def shown(page):
    return page.evaluate("document.querySelector('.reply:last-child').innerText")


def test_a_stream_credits_each_token_on_request(server):
    body = {"messages": ASK, "max_tokens": 30, "ignore_eos": True, "rows": 4}
    plain = server.events(CHAT, body)
    traced = server.events(CHAT, body | {"stream_options": {"include_proposers": True}})
    assert not any("tokens" in chunk["choices"][0] for chunk in plain)
    tokens = [token for chunk in traced for token in chunk["choices"][0].get("tokens", [])]
    counts = traced[-1]["usage"]["speculation"]
    assert (len(tokens), tokens[-1]["round"]) == (30, counts["rounds"])
    assert sum(token["proposer"] != TARGET for token in tokens) == counts["accepted"]


def test_a_chat_by_keyboard_keeps_its_history_and_folds_the_reasoning(browser, server):
    page = opened(browser, server)
    assert page.texts("#about code") == [f"{server.url}/v1", server.url]
    with server.saying("hmm\n</think>\n\n**one**"):
        page.type("first")
        page.press("Enter", shift=True)
        send(page, "line")
        finish(page)
    assert (page.texts(".reply strong"), page.texts("details p")) == (["one"], ["hmm"])
    assert "hmm" not in shown(page)
    page.press("Tab", shift=True)
    assert focused(page) == "summary"
    page.press("Enter")
    assert "hmm" in shown(page)
    page.press("Tab")
    with server.saying("</think>two"):
        send(page, "second")
        finish(page)
        assert all(part in server.prompt for part in ("first\nline", "**one**", "second"))
        page.click("#reset")
        send(page, "third")
        finish(page)
    assert ("first" in server.prompt, page.texts(".question")) == (False, ["third"])
    assert page.complaints() == []


def test_a_reply_streams_and_escape_stops_it(browser, server):
    page = opened(browser, server)
    server.gate.hold_after(12)
    with server.saying("</think>" + "7" * 500):
        send(page, "go")
        page.wait_for("document.querySelector('.reply > .markdown')?.textContent.includes('777')")
    assert page.texts("#send") == ["Stop"]
    page.press("Escape")
    finish(page)
    server.wait_for_requests(0)
    server.gate.open()
    assert page.texts(".figures")[0].endswith("stopped")
    assert (page.texts("#error"), page.complaints()) == ([""], [])


def test_the_switch_colours_each_token_by_its_drafter(browser, agent):
    ids = load(agent()).tokenize(ASK)
    plain = load(agent()).generate(ids, max_tokens=41, ignore_eos=True)
    llm = load(agent(), draft=Scripted(ids + plain.tokens, right=3, decoys=1))
    with serving(llm, {"max_tokens": 41, "ignore_eos": True, "rows": 8}) as server:
        page = opened(browser, server)
        send(page, "hi")
        finish(page)
    classes = "[...document.querySelectorAll('.tokens span')].map(span => span.className)"
    assert page.evaluate(classes) == ["by-1" if at % 4 else "by-0" for at in range(41)]
    assert " tokens/s · 4.00 tokens a round" in page.texts(".figures")[0]
    assert page.texts("#legend span") == [f"{TARGET}: 11", "Scripted: 30"]
    page.evaluate("document.querySelector('details').open = true; byId('colours').focus()")
    is_shown = "document.querySelector('.tokens .by-1').checkVisibility()"
    assert not page.evaluate(is_shown)
    page.press(" ")
    assert page.evaluate(is_shown)


def test_hostile_text_stays_text_and_fetches_nothing(browser, server):
    page = opened(browser, server)
    picture = f"![p]({server.url}/leak)"
    with server.saying(f"{HOSTILE}\n</think>\n\n{HOSTILE}\n\n{picture}"):
        send(page, HOSTILE)
        finish(page)
    assert page.texts(".question, .markdown p") == [HOSTILE] * 3 + ["p"]
    assert "".join(page.texts(".tokens")).count(HOSTILE) == 2
    assert (page.texts("#turns :is(img, script, style)"), page.texts("a")) == ([], ["p"])
    assert (page.evaluate("document.title"), page.complaints()) == ("Kapitsa", [])
    asked = {url for url in page.requests() if not url.startswith("data:")}
    assert asked == {server.url + path for path in ("/", "/v1/models", CHAT)}
    assert (
        page.evaluate("try { byId('turns').innerHTML = '<b>' } catch (e) { e.name }") == "TypeError"
    )
    policy = server.ask("/", method="GET").headers["content-security-policy"]
    assert all(f"{name} 'none'" in policy for name in ("default-src", "frame-ancestors"))


def test_markdown_becomes_elements_and_no_text_breaks_it(browser, server):
    def rendered(*texts):
        steps = f"{json.dumps(texts)}.forEach(text => showMarkdown(box, text))"
        return page.evaluate(f"box = document.createElement('div'); {steps}; box.innerHTML")

    page = opened(browser, server)
    for text, html in MARKDOWN:
        assert rendered(*(text[:end] for end in range(len(text) + 1))) == html
    for piece in ("> ", "- ", "*a ", "**", "[", "`", "[a](http://", "|", " ", "- a\n ", "a|\n"):
        assert "end" in rendered(piece * 20_000 + "a`\nend")


def test_the_key_is_asked_for(browser, agent):
    with serving(load(agent()), {"max_tokens": 3}, api_key="sesame") as server:
        page = opened(browser, server)
        assert (focused(page), page.texts("option")) == ("key", [])
        send(page, "sésame")
        page.wait_for("byId('error').textContent.includes('not this')")
        page.evaluate("byId('key').select()")
        send(page, "sesame")
        page.wait_for("byId('unlock').hidden")
        send(page, "hi")
        finish(page)
        assert "3 tokens" in page.texts(".figures")[0]
        assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie") == "0"


def test_a_model_is_chosen_and_a_failure_gives_the_question_back(browser, agent, tiny_encoder):
    loaders = {"<b>": lambda: load(agent(), max_context=64)._runtime}
    loaders |= {"embed": lambda: encoder(tiny_encoder("embed")), "gone": lambda: load("./gone")}
    with serving_models(started(loaders)) as server:
        page = opened(browser, server)
        assert page.texts("option") == ["<b>", "gone"]
        page.evaluate("byId('model').value = 'gone'")
        send(page, "hi")
        finish(page)
        assert "gone cannot be loaded" in page.texts("#error")[0]
        assert page.texts("#turns *") == []
        page.evaluate("byId('model').value = '<b>'")
        page.press("Enter")
        finish(page)
        assert (page.texts(".question"), page.texts(".figures")[0][:5]) == (["hi"], "<b> ·")


@pytest.mark.parametrize(("scheme", "paper"), [("light", "255, 255, 255"), ("dark", "20, 24, 31")])
def test_it_fits_a_phone_by_day_and_by_night(browser, server, scheme, paper):
    page = opened(browser, server, width=320, height=600, scheme=scheme)
    wide = "1" * 90
    with server.saying(f"</think>{wide}\n```\n{wide}\n```\n|{wide}|b|\n|-|-|"):
        send(page, wide)
        finish(page)
    for element in ("document.documentElement", "byId('scroller')"):
        assert page.evaluate(f"{element}.scrollWidth") <= 320
    assert page.evaluate("byId('send').getBoundingClientRect().bottom") <= 600
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == f"rgb({paper})"
