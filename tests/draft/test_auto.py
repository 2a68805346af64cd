"""What draft="auto" picks for a target."""

import shutil
import subprocess
import sys

from kapitsa import KapitsaError
from kapitsa._loading import hub
from kapitsa._models import registry
from kapitsa._models.family import DraftPair, Family
from support.checkpoints import IDS, refusal
from support.llms import load
from support.mock_hub import REPO, MockHub
from support.tiny import HYBRID, VOCABULARY
from support.trained import save_drafter

OPTIONS = {"max_tokens": 48, "ignore_eos": True}
SIZES = {"hidden": 64, "vocabulary": VOCABULARY}
PAIR = DraftPair(REPO, SIZES, "tiny-1b")
PROGRAM = f"""
import sys, kapitsa
from kapitsa._models.family import DraftPair, Family
from kapitsa._models.registry import all_families
all_families().append(Family("tiny", "Tiny", None, None, drafters=[{PAIR}]))
llm = kapitsa.load(sys.argv[1], threads=1)
reply = llm.generate({IDS * 2}, rows=16, max_tokens=8, ignore_eos=True, trace=True)
print(*sorted({{name for item in reply.rounds for names in item.proposers for name in names}}))
"""


def test_a_known_drafter_is_fetched_once_and_joins_the_context_drafter(targets, tmp_path):
    target = shutil.copytree(targets(HYBRID)[0], tmp_path / "Tiny-1B")
    server = MockHub()
    server.publish(save_drafter(tmp_path / "drafter", target))
    environment = server.environment(tmp_path / "hf")

    def proposers():
        command = [sys.executable, "-c", PROGRAM, target]
        return subprocess.check_output(command, env=environment, text=True).split()

    try:
        assert proposers() == ["context", REPO]
        requests = server.requests
        assert proposers() == ["context", REPO]
        assert server.requests == requests
    finally:
        server.stop()


def pair_with(monkeypatch, name, drafter):
    extra = Family("tiny", "Tiny", None, None, drafters=[DraftPair(drafter, SIZES, name)])
    families = [*registry.all_families(), extra]
    monkeypatch.setattr(registry, "all_families", lambda: families)


def drafters_of(target):
    return list(load(target, draft="auto").generate(IDS, max_tokens=2).stats.first_choices)


def test_without_a_known_drafter_it_takes_the_mtp_head_if_there_is_one(targets):
    assert drafters_of(targets(HYBRID)[0]) == ["context", "mtp"]
    assert drafters_of(targets()[0]) == ["context"]


def test_the_mtp_head_stands_in_for_a_drafter_that_fails(targets, tmp_path, monkeypatch, caplog):
    target = shutil.copytree(targets(HYBRID)[0], tmp_path / "Tiny-1B")
    misfit = save_drafter(tmp_path / "drafter", target, hidden_size=96)
    pair_with(monkeypatch, "tiny-1b", REPO)
    monkeypatch.setattr(hub, "fetch", lambda repo: misfit)
    assert drafters_of(target) == ["context", "mtp"]
    assert f"and the MTP head, because {REPO} cannot draft" in caplog.text


def test_auto_drafts_with_the_known_partner(tiny, monkeypatch):
    alone = load(tiny, draft="auto").generate(IDS, rows=8, **OPTIONS)
    pair_with(monkeypatch, "tiny", str(tiny))
    paired = load(tiny, draft="auto").generate(IDS, rows=8, **OPTIONS)
    assert paired.tokens == alone.tokens
    assert paired.stats.accepted > alone.stats.accepted


def test_a_partner_that_cannot_be_fetched_gets_only_a_notice(tiny, monkeypatch, caplog):
    def unreachable(repo):
        raise KapitsaError(f"{repo} cannot be downloaded")

    monkeypatch.setattr(hub, "fetch", unreachable)
    pair_with(monkeypatch, "tiny", "someone/chat")
    assert load(tiny, draft="auto").generate(IDS * 2, rows=8, **OPTIONS).stats.drafted > 0
    assert "someone/chat cannot be downloaded" in caplog.text
    assert "someone/chat cannot draft" in refusal(tiny, draft="someone/chat")
