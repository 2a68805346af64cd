"""A task of two tool calls, for the library that the argument names, with its defaults."""

import json
import sys

TASK = "What is the balance of the customer Ada, and how many lamps are in stock?"
calls = []


def get_balance(customer: str) -> str:
    """Returns the balance of the customer with this name."""
    calls.append(["get_balance", customer])
    return "918 euros"


def get_stock(product: str) -> int:
    """Returns how many of this product are in stock."""
    calls.append(["get_stock", product])
    return 473


def with_agents():
    from agents import Agent, Runner, function_tool

    tools = [function_tool(get_balance), function_tool(get_stock)]
    return Runner.run_sync(Agent(name="clerk", tools=tools), TASK).final_output


def with_pydantic_ai():
    from pydantic_ai import Agent

    return Agent("openai:local", tools=[get_balance, get_stock]).run_sync(TASK).output


if __name__ == "__main__":
    answer = {"agents": with_agents, "pydantic_ai": with_pydantic_ai}[sys.argv[1]]()
    print(json.dumps({"calls": calls, "answer": answer}))
