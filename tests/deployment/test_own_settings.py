"""The owner's chat template and settings stay out of the public bundle, wherever they are stored."""

import json
import shutil

import pytest
import transformers

import holdback
from holdback import InputError
from tests.deployment.deployed import changed_copy
from tests.support.students import write_keys

SECRET = "You are the secret assistant of Acme."
PUBLIC_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, dict):
        content = json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content)
    path.write_text(content)


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def base(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder(), tmp_path / "base")
    write(folder / "chat_template.jinja", PUBLIC_TEMPLATE)
    write(folder / "generation_config.json", {"do_sample": True, "top_k": 40})
    return folder


@pytest.fixture
def model(base, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    return changed_copy(base, tmp_path / "model", lambda own: own | {name: own[name] * 1.1})


def split(model, out, **flags):
    return holdback.split(model, private=0, device="cpu", out=out, **flags)


@pytest.mark.parametrize("has_base", [True, False])
@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("chat_template.jinja", SECRET),
        ("additional_chat_templates/tools.jinja", SECRET),
        ("chat_template.json", {"chat_template": SECRET}),
        ("tokenizer_config.json", {"chat_template": [{"name": "default", "template": SECRET}]}),
        ("tokenizer_config.json", {"default_system_prompt": SECRET}),
        ("processor_config.json", {"chat_template": SECRET}),
        ("generation_config.json", {"system_prompt": SECRET}),
    ],
)
def test_a_system_prompt_stays_private(model, base, tmp_path, file, content, has_base):
    write(model / file, content)

    split(model, tmp_path / "out", base=base if has_base else None)

    assert SECRET.encode() not in everything_in(tmp_path / "out" / "public")
    assert SECRET.encode() in everything_in(tmp_path / "out" / "private")
    template = transformers.AutoTokenizer.from_pretrained(tmp_path / "out" / "public").chat_template
    assert template == (PUBLIC_TEMPLATE if has_base else None)


def test_the_customer_gets_the_bases_generation_settings_and_the_models_end_token(model, base, tmp_path):
    write(model / "generation_config.json", {"top_k": 7, "repetition_penalty": 1.3, "eos_token_id": [2, 5]})

    result = split(model, tmp_path / "out", base=base)

    settings = transformers.GenerationConfig.from_pretrained(tmp_path / "out" / "public")
    assert (settings.top_k, settings.repetition_penalty, settings.eos_token_id) == (40, None, [2, 5])
    assert result.own_settings == ("generation-settings",)


def test_the_owner_may_publish_them_and_a_bundle_that_shows_them_is_not_passed_later(model, base, tmp_path):
    write(model / "chat_template.jinja", SECRET)

    split(model, tmp_path / "out", base=base, publish_settings=True)

    assert SECRET.encode() in everything_in(tmp_path / "out" / "public")
    with pytest.raises(InputError, match="shows your own chat template"):
        split(model, tmp_path / "out", base=base)


@pytest.mark.parametrize("base_has_tokenizer", [True, False])
def test_a_tokenizer_that_the_owner_names_is_not_taken_for_the_bases(model, base, tmp_path, base_has_tokenizer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.chat_template = SECRET
    tokenizer.save_pretrained(model)
    if not base_has_tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            (base / name).unlink()

    result = split(model, tmp_path / "out", base=base, tokenizer=model)
    flags = {"base": base, "tokenizer": model, "keys": write_keys(tmp_path), "out": tmp_path / "checked"}
    checked = holdback.check(model, deployment="hosted", **flags)

    assert SECRET.encode() not in everything_in(tmp_path / "out" / "public")
    template = transformers.AutoTokenizer.from_pretrained(tmp_path / "out" / "public").chat_template
    assert template == (PUBLIC_TEMPLATE if base_has_tokenizer else None)
    assert "chat-template" in result.own_settings
    assert len(result.base_equality.also_published) == len(checked.base_equality.also_published) == 1


@pytest.mark.parametrize("has_base", [True, False])
def test_notes_and_generation_settings_in_the_config_stay_private(model, base, tmp_path, has_base):
    original = json.loads((model / "config.json").read_text())
    own = {"temperature": 0.3, "do_sample": True, "bad_words_ids": [[7]], "prompt_version": "acme-3"}
    write(model / "config.json", own if has_base else own | {"system_prompt": SECRET, "min_p": 0.1})
    write(base / "config.json", {"temperature": 0.9, "do_sample": True})

    result = split(model, tmp_path / "out", base=base if has_base else None)

    published = json.loads((tmp_path / "out" / "public" / "config.json").read_text())
    assert published == original | ({"temperature": 0.9, "do_sample": True} if has_base else {})
    assert "config-settings" in result.own_settings
    assert b"acme-3" in (tmp_path / "out" / "private" / "config.json").read_bytes()


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("chat_template.jinja", SECRET),
        ("tokenizer_config.json", {"eos_token": "<pad>"}),
        ("generation_config.json", {"top_k": 3}),
        ("LICENSE", "All rights reserved"),
    ],
)
def test_bundles_are_not_kept_for_a_model_whose_other_files_changed(model, base, tmp_path, file, content):
    split(model, tmp_path / "out", base=base)
    write(model / file, content)

    with pytest.raises(InputError, match=r"is not the one in.*another --out"):
        split(model, tmp_path / "out", base=base)
