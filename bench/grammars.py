"""What a grammar gains as a drafter, and what offering tools costs a reply that calls none."""

import argparse
from typing import Any

import kapitsa

_EXTRACTIONS = {
    "Order 48213 was placed by Maria Lindqvist on 3 March. She lives in Uppsala and bought 4 desk "
    "lamps for 236 euros, paid by card. It has shipped.": (
        "order_reference_number:integer customer_full_name:string customer_home_city:string "
        "purchased_product_description:string purchased_item_quantity:integer "
        "total_amount_in_euros:number payment_method_used:string order_has_been_shipped:boolean"
    ),
    "Dr. Omar Haddad, 52, has led the cardiology unit at St. Vincent Hospital in Dublin since "
    "2014. He speaks Arabic and is not taking new patients.": (
        "physician_full_name:string physician_age_in_years:integer medical_department_name:string "
        "employing_hospital_name:string hospital_location_city:string year_of_appointment:integer "
        "is_accepting_new_patients:boolean"
    ),
    "Flight LH 402 left Frankfurt at 13:25 with 311 passengers and landed in Newark 40 minutes "
    "late because of strong headwinds.": (
        "scheduled_flight_number:string departure_airport_city:string arrival_airport_city:string "
        "local_departure_time:string number_of_passengers_on_board:integer "
        "arrival_delay_in_minutes:integer stated_reason_for_delay:string"
    ),
}
_STORY = [{"role": "user", "content": "Write a long story about a ferry."}]
_REPEATS = 5


def _schema(fields: str) -> dict[str, Any]:
    properties = {key: {"type": kind} for key, kind in (f.split(":") for f in fields.split())}
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def extraction(llm: kapitsa.LLM) -> None:
    replies = [
        llm.generate(
            [{"role": "user", "content": f"Extract the facts as JSON.\n\n{text}"}],
            json_schema=_schema(fields),
            enable_thinking=False,
            temperature=0,
            max_tokens=200,
        )
        for text, fields in _EXTRACTIONS.items()
    ]
    tokens = sum(len(reply.tokens) - 1 for reply in replies)
    print(f"extraction: {tokens / sum(r.stats.rounds for r in replies):.2f} tokens a round")


def offering(llm: kapitsa.LLM, count: int, tokens: int, time: str) -> None:
    """Beside the same prompt as ids. Both come from the prefix cache, and the best time counts."""
    tools = [{"name": f"t{n}", "parameters": _schema("a:string b:integer")} for n in range(count)]
    ids = llm.tokenize(_STORY, tools=tools)
    options: dict[str, Any] = {"max_tokens": tokens, "ignore_eos": True, "rows": 4}
    pairs = [
        (llm.generate(_STORY, tools=tools, **options), llm.generate(ids, **options))
        for _ in range(_REPEATS + 1)
    ][1:]
    best = [min(getattr(reply.stats, time) for reply in side) for side in zip(*pairs, strict=True)]
    print(f"{time} with {count} tools: {best[0]:.3f}, and as ids: {best[1]:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B", help="for the extraction")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    with kapitsa.load(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "context", threads=arguments.threads
    ) as llm:
        offering(llm, 100, 1, "ttft_s")
        offering(llm, 3, 120, "decode_s")
    quantize = "auto" if arguments.model.endswith(".kap") else "q4"
    with kapitsa.load(arguments.model, "context", quantize, threads=arguments.threads) as llm:
        extraction(llm)


if __name__ == "__main__":
    main()
