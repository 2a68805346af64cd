"""LangChain answers from a folder of documents, through one server.

kapitsa serve LANGUAGE_MODEL EMBEDDING_MODEL --name chat --name vectors
python examples/ask_documents.py FOLDER QUESTION
"""

import argparse
import os
from pathlib import Path

from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of .txt and .md files")
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--passages", type=int, default=3, help="that the model is shown")
    arguments = parser.parse_args()
    server = {"base_url": arguments.url, "api_key": os.environ.get("KAPITSA_API_KEY", "unused")}

    paths = sorted(path for kind in ("*.txt", "*.md") for path in arguments.folder.rglob(kind))
    if not paths:
        parser.error(f"{arguments.folder} has no .txt or .md files")
    documents = [Document(p.read_text("utf-8-sig"), metadata={"source": p.name}) for p in paths]
    splitter = RecursiveCharacterTextSplitter(chunk_size=500, chunk_overlap=50)
    embeddings = OpenAIEmbeddings(
        model="vectors",
        check_embedding_ctx_length=False,  # so that it sends text, and not OpenAI's token ids
        model_kwargs={"extra_body": {"truncate": True}},  # for a passage that is all symbols
        **server,
    )
    store = InMemoryVectorStore.from_documents(splitter.split_documents(documents), embeddings)

    passages = store.similarity_search(arguments.question, k=arguments.passages)
    context = "\n\n".join(passage.page_content for passage in passages)
    prompt = f"{context}\n\nAnswer briefly from the text above: {arguments.question}"
    chat = ChatOpenAI(model="chat", temperature=0, max_completion_tokens=200, **server)
    print(chat.invoke(prompt).text)
    print("Sources:", ", ".join(dict.fromkeys(passage.metadata["source"] for passage in passages)))


if __name__ == "__main__":
    main()
