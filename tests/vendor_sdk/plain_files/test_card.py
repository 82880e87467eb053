"""The model card, read by a Markdown parser and followed as a customer would."""

import re
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import semiopen
from semiopen.vendor_sdk.plain_files.card import write_card
from support.deployment import deployed
from support.processes import cli

CARD = """---
license: mit
tags: [chat]
---
![Logo](https://example.com/logo.png)

# Acme 7B

A model for anvils.

## Usage

```python
# Load it
model = AutoModelForCausalLM.from_pretrained("acme/plain")
```

- Or serve it:
  ```bash
  vllm serve acme/plain
  ```

```python
tokenizer = AutoTokenizer.from_pretrained("acme/plain")
```

## Citation

```bibtex
@misc{acme}
```
"""


@pytest.fixture
def card_from(package, tmp_path):
    def card_from(data, name="tiny-llama"):
        (tmp_path / "out").mkdir()
        (tmp_path / "README.md").write_bytes(data)
        manifest = semiopen.inspect(package).model_copy(update={"name": name})
        write_card(tmp_path, tmp_path / "out", manifest)
        return (tmp_path / "out/README.md").read_bytes()

    return card_from


def headings(markdown):
    html = MarkdownIt().render(markdown)
    return re.findall(r"<h(\d)[^>]*>(.*?)</h\d>", html)


def code_blocks(markdown):
    return [token.content for token in MarkdownIt().parse(markdown) if token.type == "fence"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_vendors_title_comes_first_and_no_dead_instruction_stays(card_from, encoding, newline):
    with pytest.warns(semiopen.SemiOpenWarning, match=r"other loaders \(2 blocks\)"):
        card = ModelCard(card_from(CARD.replace("\n", newline).encode(encoding)).decode())
    assert card.data.to_dict() == {"license": "mit", "tags": ["chat"]}
    titles = ["Acme 7B", "Using this model", "Usage", "Citation"]
    assert headings(card.text) == list(zip("1222", titles, strict=True))
    assert card.text.index("anvils") < card.text.index("Using this model")
    assert code_blocks(card.text)[3:] == [code_blocks(CARD)[2], code_blocks(CARD)[3]]


@pytest.mark.parametrize(
    ("card", "title"),
    [
        ("", "org/my_model &lt;b&gt; *2*"),
        ("Just a line.\n\n## Notes\n", "org/my_model &lt;b&gt; *2*"),
        ("```sh\n# A comment\n```\n", "org/my_model &lt;b&gt; *2*"),
        ("Acme\n====\nText.\n", "Acme"),
        ('<div>\n<h1 align="center">Acme</h1>\n</div>\n\n## Notes\n', "Acme"),
    ],
)
def test_a_title_of_any_form_is_kept_and_a_missing_one_is_the_name(card_from, card, title):
    text = card_from(card.encode(), "org/my_model <b> *2*").decode()
    assert headings(text)[:2] == [("1", title), ("2", "Using this model")]


def test_no_byte_of_an_older_encoding_is_lost(card_from):
    assert "# Café".encode("cp1252") in card_from("# Café".encode("cp1252"))


def test_a_customer_can_follow_it(source, tmp_path, monkeypatch, capsys):
    with deployed(tmp_path, source, "torch") as site:
        license = site.issue()[1]
        site.start_broker()
        shutil.copytree(site.package, tmp_path / "desk/PACKAGE")
        shutil.copy(license, tmp_path / "desk/license.json")
        monkeypatch.chdir(tmp_path / "desk")
        monkeypatch.setenv("SEMIOPEN_HOME", str(site.customer_home))
        text = (site.package / "README.md").read_text()
        _, check, load = code_blocks(text)
        signer = re.search(r"signer `(\w{64})`", text)[1]
        assert f"{signer} (trusted)" in cli(*check.split()[1:]).stdout
        assert "is unchecked" in cli("verify", "PACKAGE", check=False).stderr
        exec(load.replace('enclave="enclave.json"', 'license="license.json"'), {})
    assert capsys.readouterr().out.startswith("The sky is")
