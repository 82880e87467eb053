import json

import pytest
from lm_eval.tasks import TaskManager

from semiopen.vendor_sdk.compat.lm_eval import add_task_file, definition, read_task_file


def test_a_task_file_is_read_with_its_includes_and_without_running_its_code(tmp_path):
    (tmp_path / "helper.py").write_text("raise SystemExit('imported')")
    (tmp_path / "base.yaml").write_text("unsafe_code: true\n")
    path = tmp_path / "quiz.yaml"
    path.write_text("include: base.yaml\ntask: quiz\ndoc_to_text: !function helper.prompt\n")
    config = read_task_file(path)
    assert (config["task"], config["unsafe_code"]) == ("quiz", True)


def test_the_index_defines_tasks_groups_and_tags(tmp_path):
    files = {"quiz": {"task": "quiz", "tag": ["easy"]}, "all": {"group": "all", "task": ["quiz"]}}
    for name, config in files.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(config))
    manager = TaskManager(include_path=tmp_path, include_defaults=False)
    assert {name: definition(manager, name) for name in files} == files
    assert definition(manager, "easy") == ["quiz"]


@pytest.mark.parametrize("name", ["quiz", "all"])
def test_added_files_are_loaded_by_name(tmp_path, monkeypatch, name):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    data = tmp_path / "rows.jsonl"
    data.write_text('{"question": "Why?", "answer": "So."}')
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "answer",
    }
    manager = TaskManager(include_defaults=False)
    for key, config in {"quiz": task, "all": {"group": "all", "task": ["quiz"]}}.items():
        (path := tmp_path / f"{key}.yaml").write_text(json.dumps(config))
        add_task_file(manager, key, path, is_group="group" in config)
    assert list(manager.load([name])["tasks"]) == ["quiz"]
