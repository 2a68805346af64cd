"""Runs a real model under the emulation, beside the CPU, and counts what its rounds cost.

    PYTHONPATH=tests python tests/metal/count_rounds.py MODEL [DRAFTER]

A pass takes several seconds for each 100 million weights, so no test does this.
"""

import sys

import kapitsa
from support.emulation import Emulation, counting, value
from support.llms import engine_of, request_of

PROMPT = "The capital of France is"
TOKENS = 4
COUNTS = ("dispatches", "command_buffers", "waits", "buffers", "bytes_read")


def first_tokens(model, device):
    llm = kapitsa.load(model, "none", "q8", device)
    reply = llm.generate(PROMPT, max_tokens=TOKENS, temperature=0)
    return reply.tokens, reply.text, llm._runtime.model.weight_bytes


def count_round(model, draft, rows):
    """The third round, by when the scratch memory has grown."""
    llm = kapitsa.load(model, draft, "q8", "metal")
    options = {"max_tokens": 200, "ignore_eos": True, "rows": rows, "temperature": 1, "top_k": 0}
    engine = engine_of(llm)
    number = engine.add(request_of(llm, PROMPT, options | {"top_p": 1, "seed": 1}))
    value("dry").value = draft == "none"  # a drafter needs real results, and plain rounds do not
    while not engine.take(number).tokens:
        engine.step()
    for _ in range(2):
        engine.step()
    value("dry").value = 0
    with counting(*COUNTS) as counts:
        engine.step()
    return counts


def main(model, draft=None):
    emulation = Emulation.build()
    print("CPU:", first_tokens(model, "cpu"), flush=True)
    print("Metal:", emulation.call(first_tokens, model, "metal"), flush=True)
    metered = emulation.metered()
    print("A plain round:", metered.call(count_round, model, "none", 1), flush=True)
    if draft is not None:
        print("A round of 8 rows:", metered.call(count_round, model, draft, 8))


if __name__ == "__main__":
    main(*sys.argv[1:])
