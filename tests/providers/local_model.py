"""Real models as GGUF files, built once under `.cache/`: a tiny one for tests, and two to measure with."""

import hashlib
import json
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tests.real import CACHE, unavailable

# The models' own templates leave tool calls out. This one writes them in the Hermes convention.
TEMPLATE = r"""
{%- set has_system = messages[0].role == 'system' -%}
{{- '<|im_start|>system\n' + HEADER -}}
{{- messages[0].content if has_system else 'You are a helpful assistant.' -}}
{%- if tools -%}
  {{- '\n\n' + TOOLS_OPEN + '\n<tools>\n' -}}
  {%- for tool in tools -%}{{- tool | tojson -}}{{- '\n' -}}{%- endfor -%}
  {{- '</tools>\n' + TOOLS_CLOSE + '\n<tool_call>\n' -}}
  {{- '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>' -}}
{%- endif -%}
{{- '<|im_end|>\n' -}}
{%- for message in (messages[1:] if has_system else messages) -%}
  {%- if message.role == 'tool' -%}
    {{- '<|im_start|>user\n<tool_response>\n' + message.content + '\n</tool_response>' -}}
  {%- else -%}
    {{- '<|im_start|>' + message.role + '\n' + (PREFILL if message.role == 'assistant' else '') -}}
    {{- message.content or '' -}}
    {%- for use in message.tool_calls or [] -%}
      {%- set given = use.function.arguments -%}
      {{- '<tool_call>\n{"name": "' + use.function.name + '", "arguments": ' -}}
      {{- given if given is string else given | tojson -}}{{- '}\n</tool_call>' -}}
    {%- endfor -%}
  {%- endif -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' + PREFILL -}}{%- endif -%}
""".strip()


class Recipe(NamedTuple):
    repo: str
    shards: tuple[str, ...]  # named, since not every mirror of the hub can list a repository
    architecture: str
    tokenizer: str
    weights: str
    wording: dict[str, str]  # the parts of TEMPLATE that differ

    @property
    def template(self):
        text = TEMPLATE
        for name, words in self.wording.items():
            text = text.replace(name, repr(words))
        return text


TINY = Recipe(
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    ("model.safetensors",),
    "llama",
    "smollm",
    "Q8_0",
    {
        "HEADER": "",
        "TOOLS_OPEN": "You can call these functions:",
        "TOOLS_CLOSE": "To call one, reply with:",
        "PREFILL": "",
    },
)
SMOLLM2 = TINY._replace(repo="HuggingFaceTB/SmolLM2-1.7B-Instruct", weights="Q4_0")
# In the format that it was trained on, with thinking off: that is too slow on two cores.
SMOLLM3 = Recipe(
    "HuggingFaceTB/SmolLM3-3B",
    ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"),
    "smollm3",
    "smaug-bpe",
    "Q4_0",
    {
        "HEADER": "## Metadata\n\nKnowledge Cutoff Date: June 2025\nReasoning Mode: /no_think\n\n"
        "## Custom Instructions\n\n",
        "TOOLS_OPEN": "### Tools\n\nYou may call one or more functions to assist with the user query.\n"
        "You are provided with function signatures within <tools></tools> XML tags:\n",
        "TOOLS_CLOSE": "\nFor each function call, return a json object with function name and arguments "
        "within <tool_call></tool_call> XML tags:",
        "PREFILL": "<think>\n\n</think>\n",
    },
)


def gguf_path(recipe=TINY):
    if not all(find_spec(name) for name in ("xllamacpp", "gguf", "huggingface_hub")):
        unavailable("the `real` extra")
    version = hashlib.sha256(recipe.template.encode()).hexdigest()[:8]
    path = CACHE / "models" / f"{recipe.repo.partition('/')[2]}-{version}.gguf"
    if not path.exists():
        from huggingface_hub import hf_hub_download

        path.parent.mkdir(parents=True, exist_ok=True)
        wanted = ["config.json", "tokenizer.json", *recipe.shards]
        source = {name: Path(hf_hub_download(recipe.repo, name, cache_dir=CACHE / "hub")) for name in wanted}
        convert(recipe, source, path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return path


def convert(recipe, source, target):
    import gguf

    config = json.loads(source["config.json"].read_text())
    writer = gguf.GGUFWriter(target, recipe.architecture)
    for add, key in [
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_bos_token_id, "bos_token_id"),
        (writer.add_eos_token_id, "eos_token_id"),
    ]:
        add(config[key])
    writer.add_chat_template(recipe.template)
    writer.add_sampling_top_k(1)  # greedy, so that a run does not depend on luck
    add_tokenizer(writer, recipe.tokenizer, json.loads(source["tokenizer.json"].read_text()))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in (one for shard in recipe.shards for one in tensors(source[shard])):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Each head's rotary halves lie one after the other here, and interleaved in llama.cpp.
            half = config["hidden_size"] // config["num_attention_heads"] // 2
            values = values.reshape(-1, 2, half, values.shape[1]).transpose(0, 2, 1, 3).reshape(values.shape)
        delicate = "embed" in name or "v_proj" in name
        kind = gguf.GGMLQuantizationType[
            "F32" if values.ndim == 1 else "Q8_0" if delicate else recipe.weights
        ]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer, kind, tokenizer):
    from gguf import TokenType

    by_id = {index: token for token, index in tokenizer["model"]["vocab"].items()}
    by_id |= {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    types = {
        token["id"]: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        for token in tokenizer["added_tokens"]
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(kind)
    writer.add_add_bos_token(False)
    writer.add_token_list([by_id[index] for index in range(len(by_id))])
    writer.add_token_types([types.get(index, TokenType.NORMAL) for index in range(len(by_id))])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )


def tensors(path):
    """numpy has no bfloat16, which is the upper half of a float32."""
    import numpy

    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            assert entry["dtype"] == "BF16"
            begin, end = entry["data_offsets"]
            file.seek(start + begin)
            halves = numpy.frombuffer(file.read(end - begin), "<u2")
            yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])
