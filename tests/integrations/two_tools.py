"""A task whose second call needs the first's result, for the library that the argument names."""

import json
import sys

INSTRUCTIONS = (
    "You answer by calling tools, one at a time. Your first call is always find_customer, with the "
    "customer's name. Never guess an id. Once you have the id, call get_balance with it."
)
TASK = "What is the balance of the customer Ada?"
calls = []


def find_customer(name: str) -> int:
    """Returns the id of the customer with this name."""
    calls.append(["find_customer", name])
    return 5821


def get_balance(customer_id: int) -> str:
    """Returns the balance of the customer with this id."""
    calls.append(["get_balance", customer_id])
    return "918 euros" if customer_id == 5821 else "There is no such customer."


def with_agents():
    from agents import Agent, ModelSettings, Runner, function_tool

    agent = Agent(
        name="clerk",
        instructions=INSTRUCTIONS,
        tools=[function_tool(find_customer), function_tool(get_balance)],
        model_settings=ModelSettings(parallel_tool_calls=False),
    )
    return Runner.run_sync(agent, TASK).final_output


def with_pydantic_ai():
    from pydantic_ai import Agent

    agent = Agent(
        "openai:local",
        instructions=INSTRUCTIONS,
        tools=[find_customer, get_balance],
        model_settings={"parallel_tool_calls": False},
    )
    return agent.run_sync(TASK).output


if __name__ == "__main__":
    answer = {"agents": with_agents, "pydantic_ai": with_pydantic_ai}[sys.argv[1]]()
    print(json.dumps({"calls": calls, "answer": answer}))
