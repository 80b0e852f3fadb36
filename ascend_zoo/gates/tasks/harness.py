"""Runs lm-eval's own tasks, on the hub's data sets or on a folder of JSON Lines files."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import UndefinedError

from ascend_zoo.gates.spec import Task


class Scored(NamedTuple):
    metrics: dict[str, Any]  # by "metric,filter"
    items: int
    samples: list[dict[str, Any]]


def load_task(task: Task, data: Path | None) -> Any:
    """Load an lm-eval task and its data set, so that missing data is found before an engine starts."""
    from lm_eval.tasks._yaml_loader import load_yaml

    manager = task_manager(task.task)
    if task.task not in manager.all_subtasks:
        raise ValueError(f"task: lm-eval has no single task {task.task!r}; `lm_eval ls tasks` lists them")
    config = load_yaml(manager.task_index[task.task].yaml_path, resolve_func=True)
    config |= {} if data is None else from_folder(task, config, data)
    try:
        loaded = manager.load([config])["tasks"][task.task]
    except OSError as error:
        raise OSError(f"The data set of {task.task} did not load ({error}): give --data FOLDER") from error
    except (LookupError, UndefinedError) as error:
        raise ValueError(f"The items of {task.task} in {data} lack a field that it reads: {error}") from None
    metrics = [each["metric"] for each in loaded.config.metric_list]
    filters = [each["name"] for each in loaded.config.filter_list or [{"name": "none"}]]
    for key, known in (("metric", metrics), ("filter", filters)):
        if getattr(task, key) not in known:
            raise ValueError(f"{key}: {task.task} has no {getattr(task, key)!r}, only {', '.join(known)}")
    return loaded


def task_manager(name: str) -> Any:
    """Indexing all of lm-eval's tasks is slow, so the folder that the name begins with is tried first."""
    import lm_eval.tasks

    root = Path(lm_eval.tasks.__file__).parent
    manager = indexed(*(folder for folder in root.iterdir() if folder.name == name.partition("_")[0]))
    return manager if name in manager.all_subtasks else indexed(root)


@cache
def indexed(*folders: Path) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=list(folders), include_defaults=False)


def from_folder(task: Task, config: dict[str, Any], data: Path) -> dict[str, Any]:
    """The settings that make a task read DATA/<task>*_<split>*.jsonl. Only the splits in use are needed."""
    import datasets

    scored = config.get("test_split") or config["validation_split"]
    examples = config.get("fewshot_split") or config.get("training_split")
    draws = task.shots and "samples" not in config.get("fewshot_config", {})
    examples = examples if draws else None
    data_set = Path(config.get("dataset_path") or task.task).name
    files = {split: find_split(data, task.task, data_set, split) for split in {scored, examples} if split}
    splits = {split: datasets.Dataset.from_list(read_items(file)) for split, file in files.items()}
    return {
        "custom_dataset": lambda **_: datasets.DatasetDict(splits),
        "test_split": scored,
        "validation_split": None,
        "training_split": examples,
        "fewshot_split": examples,
    }


def find_split(data: Path, task: str, data_set: str, split: str) -> Path:
    """A variant such as gsm8k_cot reads its data set's file, if it has none of its own."""
    own = f"{task}*_{split}*.jsonl"
    files = list(data.glob(own)) or list(data.glob(f"{data_set}_{split}*.jsonl"))
    if len(files) != 1:
        raise ValueError(f"{data} needs one file named {own}, and has {len(files)}")
    return files[0]


def read_items(file: Path) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for number, line in enumerate(file.read_bytes().splitlines(), 1):
        if line.strip():
            try:
                rows.append(json.loads(line))
                if fields(rows[-1]) != fields(rows[0]):
                    raise ValueError(f"its fields are {fields(rows[-1])}, after {fields(rows[0])}")
            except (ValueError, AttributeError) as error:
                cause = f"{file}, line {number}: {error}"
                raise ValueError(f"{cause}. Give one JSON object a line, in UTF-8") from None
    if not rows:
        raise ValueError(f"{file} is empty")
    return rows


def fields(row: dict[str, Any]) -> dict[str, str]:
    """An item's fields and types. All items must agree, or a missing field would be prompted as "None"."""
    return {name: type(value).__name__ for name, value in row.items()}


def evaluate(task: Task, loaded: Any, backend: Any, arguments: Any, limit: int | None) -> Scored:
    """Uses lm-eval's default seeds, so that its own command line draws the same few-shot examples."""
    from lm_eval import simple_evaluate

    results = simple_evaluate(
        model=backend,
        model_args=arguments,
        tasks=[loaded],
        task_manager=indexed(),
        num_fewshot=task.shots,
        limit=min(filter(None, (task.items, limit)), default=None),
        apply_chat_template=task.chat,
        gen_kwargs=task.generation.model_dump(exclude_none=True) or None,
        bootstrap_iters=0,
    )
    items = results["n-samples"][task.task]["effective"]
    return Scored(results["results"][task.task], items, results["samples"][task.task])
