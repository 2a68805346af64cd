"""lm-eval chooses the same answers through the server as through its own transformers backend."""

import json

import lm_eval
import lm_eval.tasks
import numpy as np
import pytest

from harness.processes import our_server
from kapitsa._loading import hub
from support.tiny import SMOL

# The first of each pair fills the question. The three pairs before it give the wrong answers.
FACTS = {
    "What is the capital of {}?": "France:Paris Peru:Lima Kenya:Nairobi Norway:Oslo Japan:Tokyo "
    "Iceland:Reykjavík Ghana:Accra Nepal:Kathmandu Latvia:Riga Ecuador:Quito",
    "What is the opposite of {}?": "hot:cold early:late heavy:light ancient:modern timid:bold "
    "scarce:plentiful rigid:flexible shallow:deep humble:proud hollow:solid",
    "What is {}?": "2+2:4 7*8:56 9-4:5 12+19:31 81/9:9 6*7:42 100-37:63 15+8:23 3*11:33 50/2:25",
    "What is a young {} called?": "cat:kitten dog:puppy sheep:lamb horse:foal goat:kid "
    "swan:cygnet frog:tadpole deer:fawn cow:calf kangaroo:joey",
}


def questions():
    for question, facts in FACTS.items():
        subjects, answers = zip(*(pair.split(":") for pair in facts.split()), strict=True)
        for at, subject in enumerate(subjects):
            choices = sorted(answers[at - back] for back in range(4))
            text = f"Question: {question.format(subject)}\nAnswer:"
            yield {"text": text, "choices": choices, "right": choices.index(answers[at])}


@pytest.fixture(scope="module")
def loglikelihoods(loopback_only, tmp_path_factory):
    """Gives them by question and choice."""
    folder = tmp_path_factory.mktemp("task")
    (folder / "test.jsonl").write_text("\n".join(map(json.dumps, questions())))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(folder / "test.jsonl")},
            "cache_dir": str(folder),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    }

    def evaluate(backend, **arguments):
        manager = lm_eval.tasks.TaskManager(include_defaults=False)
        outcome = lm_eval.simple_evaluate(
            backend, arguments, [task], batch_size=8, task_manager=manager
        )
        print(backend, "accuracy:", outcome["results"]["facts"]["acc,none"])
        samples = sorted(outcome["samples"]["facts"], key=lambda sample: sample["doc_id"])
        return np.array([[score for score, _ in sample["filtered_resps"]] for sample in samples])

    return evaluate


@pytest.fixture(scope="module")
def expected(loglikelihoods):
    return loglikelihoods("hf", pretrained=str(hub.fetch(SMOL)), dtype="float32", device="cpu")


@pytest.mark.parametrize("tokenizer", ["huggingface", "remote"])
def test_the_answers_are_the_same_unquantised(loglikelihoods, expected, tokenizer):
    with our_server(SMOL, "--quantize=none") as server:
        ours = loglikelihoods(
            "local-completions",
            model=str(hub.fetch(SMOL)),
            base_url=f"http://127.0.0.1:{server.port}/v1/completions",
            tokenizer_backend=tokenizer,
        )
    print(f"largest difference of a loglikelihood: {np.abs(ours - expected).max():.4f}")
    assert ours.shape == (40, 4)
    assert ours.argmax(1).tolist() == expected.argmax(1).tolist()
