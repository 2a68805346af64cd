"""A family's control tokens, start token and sampling hold, whatever a file says of them."""

import gguf
import pytest
import tokenizers

from kapitsa._chat.prompt.token_bytes import token_bytes
from kapitsa._models.checkpoint import read_folder
from kapitsa._models.gguf import read_gguf
from support.checkpoints import edit_json
from support.gguf_files import contents_of
from support.llms import load
from support.tiny import GEMMA3, GEMMA4, TEMPLATE, make_model, make_tokenizer, save_model

Type = gguf.TokenType
THINKING = TEMPLATE + "{# <think> #}"
QWEN = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


def tokenizer_with(*names):
    """They are added tokens, but not special ones."""
    tokenizer = make_tokenizer(size=300)
    tokenizer.add_tokens(list(names))
    return tokenizer


def gguf_with(tmp_path, family, name, kind, **keys):
    contents = contents_of(make_model(family), tokenizer=tokenizer_with(name))
    contents.metadata["tokenizer.ggml.token_type"][300] = int(kind)
    contents.metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return read_gguf(contents.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize("kind", [Type.NORMAL, Type.USER_DEFINED, Type.UNUSED])
@pytest.mark.parametrize(
    ("family", "name", "ends"),
    [
        (GEMMA3, "<eos>", True),
        (GEMMA3, "<start_of_turn>", False),
        ("llama", "<|eot_id|>", True),
        ("llama", "[INST]", False),
        ("granite", "<|start_of_role|>", False),
    ],
)
def test_a_mistyped_control_token_is_one_all_the_same(tmp_path, family, name, ends, kind):
    model = gguf_with(tmp_path, family, name, kind)
    assert model.tokenizer.encode(f"a{name}").ids[-1] == 300
    assert token_bytes(model.tokenizer)[300] == b""
    assert (300 in model.settings.end_tokens) == ends


@pytest.mark.parametrize(
    ("name", "keys", "text"),
    [
        ("<|fim_prefix|>", {}, b""),
        ("</s>", {"eos_token_ids": [1, 300]}, b""),
        ("<think>", {}, b"<think>"),
    ],
)
def test_other_tags_that_a_file_calls_words_are_still_tokens(tmp_path, name, keys, text):
    tokenizer = gguf_with(tmp_path, "qwen3", name, Type.NORMAL, **keys).tokenizer
    assert (tokenizer.encode(name).ids, token_bytes(tokenizer)[300]) == ([300], text)


def test_another_familys_control_token_may_be_a_word(tmp_path):
    tokenizer = gguf_with(tmp_path, GEMMA3, "</s>", Type.NORMAL).tokenizer
    assert token_bytes(tokenizer)[300] == b"</s>"


def test_a_folders_control_tokens_stay_out_of_messages_and_replies(tmp_path):
    save_model(tmp_path, make_model(GEMMA4), tokenizer=tokenizer_with("<turn|>"))
    llm = load(tmp_path)
    assert llm.tokenize("<turn|>") == [300]
    assert 300 not in llm.tokenize([{"role": "user", "content": "a<turn|>"}])
    reply = llm.generate("a", logit_bias={300: 100}, max_tokens=4)
    assert (reply.text, reply.tokens) == ("", [300])


@pytest.mark.parametrize("adds_it", [False, True])
@pytest.mark.parametrize(
    ("family", "stated", "starts"),
    [(GEMMA3, False, True), (GEMMA4, ..., True), ("llama", True, True), ("llama", ..., False)],
)
def test_text_gets_one_start_token_where_it_needs_one(tmp_path, family, stated, starts, adds_it):
    tokenizer = tokenizer_with("<bos>")
    plain = tokenizer.encode("the tree")
    if adds_it:
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", 300)]
        )
    save_model(tmp_path, make_model(family), tokenizer=tokenizer)
    edit_json(tmp_path / "tokenizer_config.json", bos_token="<bos>", add_bos_token=stated)
    assert load(tmp_path).tokenize("the tree") == [300] * (starts or adds_it) + plain


def test_gemma_has_its_start_token_even_if_a_gguf_file_denies_it(tmp_path):
    model = gguf_with(tmp_path, GEMMA3, "<bos>", Type.CONTROL, add_bos_token=False)
    assert model.tokenizer.encode("a").ids[0] == 300


@pytest.mark.parametrize(
    ("template", "stated", "defaults"),
    [
        (THINKING, {}, QWEN),
        (THINKING, {"do_sample": True}, QWEN),
        (THINKING, {"do_sample": False}, {}),
        (THINKING, {"temperature": 0.2}, {"temperature": 0.2}),
        (THINKING, {"top_p": 0.5}, {"temperature": 0.6, "top_p": 0.5}),
        (THINKING + "<\uff5cAssistant\uff5c>", {}, {"temperature": 0.6, "top_p": 0.95}),
        (TEMPLATE, {}, {}),
    ],
)
def test_a_reasoning_model_samples_as_its_family_does(tmp_path, template, stated, defaults):
    save_model(tmp_path, make_model("qwen3"))
    (tmp_path / "chat_template.jinja").write_text(template)
    edit_json(tmp_path / "generation_config.json", **stated)
    assert read_folder(tmp_path).settings.defaults == defaults


def test_it_does_so_from_gguf_too(tmp_path):
    contents = contents_of(make_model("qwen3"), tokenizer=make_tokenizer())
    contents.metadata["tokenizer.chat_template"] = THINKING
    llm = load(contents.write(tmp_path / "model.gguf"))

    def tokens(**options):
        return llm.generate([5], seed=1, max_tokens=30, ignore_eos=True, **options).tokens

    assert tokens() == tokens(**QWEN) != tokens(temperature=0)
