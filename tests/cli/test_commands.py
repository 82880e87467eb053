import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

import semiopen
from semiopen.runtime.process.console import harmless
from support.processes import cli, cli_json

pytestmark = pytest.mark.slow


def stock_reply(stock, tokenizer, messages):
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = stock.generate(**inputs, max_new_tokens=10)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_help_loads_no_heavy_library():
    script = """
import sys
from semiopen.cli import main
main(["--help"], standalone_mode=False)
print({"torch", "transformers", "pydantic", "rich", "numpy"} & sys.modules.keys())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "pack" in output
    assert output.endswith("set()\n")


def test_every_public_name_exists():
    assert all(getattr(semiopen, name).__name__ == name for name in semiopen.__all__)


def test_pack_inspect_verify_and_keys(source, tmp_path, new_home, fresh_processes):
    packed = cli("pack", source, "--epsilon", 0.5, "--name", "[red]x", cwd=tmp_path)
    package = tmp_path / "tiny-llama-semiopen"
    listed = cli_json("keys")
    assert f"Created a new root key, {listed['signer']}" in packed.stderr
    for said in ("proxy", "unaudited", "under 1B"):
        assert said in packed.stderr
    for shown in ("Seed 20", "Seed 1234", "Threshold", "model-written", listed["signer"]):
        assert shown in packed.stdout

    described = cli_json("inspect", package)
    assert (described["layers"], described["name"]) == (1, "[red]x")
    assert list(listed["seals"]) == [described["seal_id"]]
    assert "not audited" in cli("inspect", package).stdout
    assert "[red]x" in cli("list").stdout

    assert cli_json("verify", package)["ok"] is True
    cli("keys", "public", "-o", tmp_path / "vendor.pem")
    customer = {"home": tmp_path / "customer"}
    unchecked = cli_json("verify", package, check=False, **customer)
    assert (unchecked["ok"], unchecked["signer"]) == (False, "unchecked")
    pinned = ("verify", package, "--vendor-key", tmp_path / "vendor.pem")
    assert cli_json(*pinned, **customer)["ok"] is True
    (package / "config.json").write_text("{}")
    failures = cli_json(*pinned, check=False, **customer)["failures"]
    assert failures == ["config.json was changed after it was signed."]

    assert "no passphrase" in cli("keys", "backup", tmp_path / "backup").stderr
    assert cli("keys", "restore", tmp_path / "backup", **customer).stdout == "Keys added: 3\n"


def test_select_and_pack_print_json_alone_on_standard_output(source, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps({"text": f"sample {n}"}) for n in range(5)))
    result = cli_json("select", source, "--data", data, "--data", data, "--exact", "--epsilon", 0.5)
    assert (result["layers"], result["samples_read"], result["samples_used"]) == (1, 10, 10)
    assert result["dd"][0] >= 0.5 * result["dd_full"] > 0
    packed = cli_json("pack", source, "--layers", 3, "--name", "deep", "-o", tmp_path / "out")
    assert (packed["output"], packed["layers"]) == (str(tmp_path / "out"), 3)


def test_run_answers_a_prompt_through_the_chat_template(package, stock):
    tokenizer = AutoTokenizer.from_pretrained(package)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "{{ 1 }}"}]
    result = cli("run", package, "{{ 1 }}", "--system", "Be brief.", "--max-new-tokens", 10)
    assert result.stdout == harmless(stock_reply(stock, tokenizer, messages)) + "\n"
    assert "simulated" in result.stderr


def test_run_with_no_prompt_keeps_the_conversation(package, stock):
    tokenizer = AutoTokenizer.from_pretrained(package)
    messages, expected, replies = [], "", []
    for line in ("One", "Two"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": stock_reply(stock, tokenizer, messages)})
        expected += harmless(messages[-1]["content"]) + "\n"
        replies.append({"prompt": line, "reply": messages[-1]["content"]})
    assert cli("run", package, "--max-new-tokens", 10, stdin="One\n\nTwo\n").stdout == expected
    lines = cli("run", package, "--max-new-tokens", 10, "--json", stdin="One\nTwo\n").stdout
    assert list(map(json.loads, lines.splitlines())) == replies


def test_a_chat_survives_a_bad_prompt_and_an_abandoned_reply(model, package):
    chat = semiopen.Chat(package)
    for prompt, cause in (("x" * 300, "context holds 256"), (" ", "empty"), ("\udcff", "UTF-8")):
        with pytest.raises(semiopen.SemiOpenError, match=cause):
            next(chat.reply(prompt))
    torch.manual_seed(0)
    reply = chat.reply("Hello", temperature=2)
    next(reply)
    reply.close()
    assert chat.messages == []
    assert "".join(chat.reply("Hello", max_new_tokens=5)) == chat.messages[1]["content"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("inspect", "/no/such/folder"), "There is no folder"),
        (("verify", "."), "not a semiopen package"),
        (("keys", "public"), "no keys"),
        (("keys", "restore", "absent"), "No such file"),
        (("select", ".", "--data", "absent.csv"), "absent.csv"),
    ],
)
def test_a_mistake_gets_one_line_and_at_most_a_hint(arguments, cause, tmp_path, new_home):
    result = cli(*arguments, check=False, cwd=tmp_path)
    error, *hint = result.stderr.splitlines()
    assert result.stdout == ""
    assert error.startswith("Error: ")
    assert cause in error
    assert [line[:6] for line in hint] in ([], ["Hint: "])
