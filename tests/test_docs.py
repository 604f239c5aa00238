"""The manual, held to the library."""

import copy
import importlib
import json
import re
import shlex
import sys
from pathlib import Path
from types import FunctionType
from unittest import mock

import pytest
import torch

import leanadam
import leanadam_hf
from benchmarks import publish
from leanadam import cli
from support.manual import DOCS, PAGES, examples, run_examples
from support.messages import all_texts, messages
from support.networks import batches, make_network
from support.training import ROOT, assert_same, give_gradients, snapshot, train


def read(name):
    return (DOCS / name).read_text(encoding="utf-8")


def commands(page, program):
    """The arguments of each of the page's shell lines that starts with `program`."""
    lines = "".join(examples(page, "sh")).replace("\\\n", "").splitlines()
    return [words[1:] for line in lines if (words := shlex.split(line, comments=True))[:1] == [program]]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    leanadam_hf.unregister()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_in_the_repository(page):
    """`make docs` checks them on the site."""
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page):
    languages = re.findall(r"^```(\w*)", page.read_text(encoding="utf-8"), re.MULTILINE)[::2]
    assert set(languages) <= {"python", "sh", "text", "json", "yaml"}, "no test would run the others"

    model = torch.nn.Linear(64, 64)
    theirs = train(torch.optim.AdamW(model.parameters()), 1)
    theirs.zero_grad()
    Path("out/checkpoint-1").mkdir(parents=True)
    for path in ("optimizer.pt", "out/checkpoint-1/optimizer.pt"):
        torch.save(theirs.state_dict(), path)
    run_examples(page, leanadam=leanadam, model=model, theirs=theirs, batches=batches())

    with mock.patch("leanadam_run.launcher.launch"):  # `run` checks its options, but the scripts are the reader's
        for arguments in commands(page, "leanadam"):
            if "$file" not in arguments:  # DeepSpeed's tests take those steps
                cli.main(arguments)


def test_the_first_loop_needs_nothing_else_and_resumes_exactly():
    names = run_examples(DOCS / "training.md")
    _, unbroken = names["train"](Path("unbroken.pt"), until=40)
    assert_same(snapshot(names["optimizer"]), snapshot(unbroken))
    assert unbroken.memory().state_bytes < 2.5 * sum(param.numel() for param in names["model"].parameters())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("writer", [leanadam.AdamW8bit, torch.optim.AdamW])
def test_the_distributed_checkpoint_example_restores_a_model_that_has_gradients(writer):
    names = run_examples(DOCS / "distributed.md")
    saved, loaded = make_network(), make_network()
    optimizer = train(writer(saved.parameters()), 2)
    names["save"](saved, optimizer, "run")
    expected, resumed = (leanadam.AdamW8bit(model.parameters()) for model in (saved, loaded))
    expected.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    give_gradients(list(loaded.parameters()), 0)
    names["load"](loaded, resumed, "run")
    assert_same(*(snapshot(train(each, 1, first=2))["weights"] for each in (resumed, expected)))


def test_lightnings_yaml_builds_what_it_names():
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    import leanadam_lightning

    (text,) = examples(DOCS / "lightning.md", "yaml")
    Path("run.yaml").write_text(text)
    with mock.patch("sys.argv", ["train.py"]):
        command = LightningCLI(BoringModel, args=["--config", "run.yaml"], run=False, seed_everything_default=False)
    optimizer = command.model.configure_optimizers()
    assert (type(optimizer), optimizer.defaults["weights"]) == (leanadam.AdamW8bit, "kahan")
    assert leanadam_lightning.SwapScheduler in map(type, command.trainer.callbacks)


def test_fairseq_parses_its_commands_into_leanadams_optimizer():
    importlib.import_module("leanadam_fairseq")  # before fairseq
    from fairseq import optim, options

    trainings = [words[1:] for words in commands(DOCS / "fairseq.md", "leanadam-fairseq") if words[0] == "train"]
    assert trainings
    for arguments in trainings:
        parsed = options.parse_args_and_arch(options.get_training_parser(), arguments)
        assert optim.OPTIMIZER_REGISTRY[parsed.optimizer].__module__.startswith("leanadam_fairseq")


def test_deepspeeds_config_is_part_of_the_one_that_its_recipe_runs():
    from zero_offload import CONFIG

    (shown,) = map(json.loads, examples(DOCS / "deepspeed.md", "json"))
    assert shown.pop("zero_optimization").items() <= CONFIG["zero_optimization"].items()
    assert shown.items() <= CONFIG.items()


def test_the_table_of_variants_is_the_librarys():
    section = read("options.md").split("## Variants")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `([a-z_0-9]+)` \| `([A-Z]\w+)` \|", section, re.MULTILINE)
    assert rows == [(name, each.config.optimizer_class.__name__) for name, each in leanadam.VARIANTS.items()]


def test_the_reference_has_every_public_name():
    import leanadam_lightning

    public = {
        f"{each.__name__}.{name}" for each in (leanadam, leanadam_hf, leanadam_lightning) for name in each.__all__
    }
    configs = {f"{name}Config" for name in public}  # one sentence covers them
    assert set(re.findall(r"^::: (.*)", read("reference.md"), re.MULTILINE)) == public - configs


def is_an_adapters(value):
    if issubclass(type(value), type):
        return value.__module__.startswith("leanadam_")
    function = value.__func__ if type(value) in (staticmethod, classmethod) else value
    return type(function) is FunctionType and function.__globals__.get("__name__", "").startswith("leanadam_")


def test_the_list_of_patches_has_all_that_the_adapters_put_into_other_libraries():
    for name in ("leanadam_fairseq", "fairseq.trainer", "lightning", "leanadam_lightning", "transformers.trainer"):
        importlib.import_module(name)
    leanadam_hf.register(take_over=True)
    libraries = {"torch", "transformers", "accelerate", "lightning", "pytorch_lightning", "fairseq", "fairscale"}
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in libraries]
    classes = {each for module in modules for each in vars(module).values() if issubclass(type(each), type)}
    owners = [*modules, *(each for each in classes if not is_an_adapters(each))]
    patched = {name for owner in owners for name, value in vars(owner).items() if is_an_adapters(value)}
    assert {"train", "init_deepspeed", "_build_optimizer"} <= patched
    assert patched - set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", read("patches.md"))))) == set()


def test_the_readme_shows_the_memory_of_the_demos_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        distilgpt2 = GPT2LMHeadModel(GPT2Config(n_layer=6))
    params = [torch.empty(each.shape, requires_grad=True) for each in distilgpt2.parameters()]
    forecast = str(leanadam.AdamW8bit(params).memory()).splitlines()[0]
    (shown,) = examples(ROOT / "README.md", "text")
    losses, memory = shown.splitlines()
    assert re.fullmatch(r"Held-out loss: [\d.]+ before, [\d.]+ after 50 steps of adamw_8bit", losses)
    assert memory == forecast.replace(", from the first step", "")


def test_the_walk_through_a_step_names_functions_that_exist():
    rows = re.findall(r"^\| (?:&emsp;)?`(\S+\.(?:py|h|cpp))` \| (`.*?`) \|", read("architecture.md"), re.MULTILINE)
    walk = rows[: [file for file, _ in rows].index("run/step.h") + 1]
    for file, functions in walk:
        source = (ROOT / "core" / ("leanadam" if file.endswith(".py") else "csrc") / file).read_text(encoding="utf-8")
        for name in re.findall(r"\w+", functions):
            assert re.search(rf"(def|class|void|Owned) {name}\b", source), f"{file} has no {name}"


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(docs/(\w+\.md)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert set(linked) == {page.name for page in DOCS.glob("*.md")}


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_measured_data(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- table:" in text
    assert publish.with_tables(text) == text


def quotes():
    """What the first column of each table of messages has in backticks, as patterns."""
    tables = re.findall(r"^\| Words \|.*?\n(.*?)(?:\n\n|\Z)", read("troubleshooting.md"), re.MULTILINE | re.DOTALL)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    found = [quote for cell in cells for quote in re.findall(r"`(.+?)`", cell)]
    return {quote: re.compile(".*".join(map(re.escape, quote.split("…")))) for quote in found}


# The page's introduction covers the errors that only restate a bad argument, or a bad file on the command line.
BAD_ARGUMENT = re.compile(
    "^Invalid |has no (option|optimizer|parameter)|unexpected keyword|conflicts with|is not an option|is for …=|"
    "=(…|True) is not supported|needs offload_dir|not both|in no parameter's name|[(][)] takes |always decouples|"
    "drop optim_bits|is the base of|There is one GlobalOptimManager|holds no optimizer's state"
)
ONLY_BAD_ARGUMENTS = ("cli/", "planner/", "options/text.py", "checkpoint/files.py", "checkpoint/pickles.py")
# These are caught, and become a part of another message.
CAUGHT = re.compile(
    "^(a trial step's|this part has no|cudaHostRegister|it would waste|only … is free|…, of shape)"
    "|^its state is factored|pages$|^a page of"
)


def needs_a_row(message):
    if message.kind == "warning":
        return True
    is_bad_argument = message.path.startswith(ONLY_BAD_ARGUMENTS) or BAD_ARGUMENT.search(message.text)
    return not (is_bad_argument or message.kind == "UnreadableError" or CAUGHT.search(message.text))


def test_troubleshooting_quotes_only_words_that_the_source_has():
    texts = "\n".join(set(all_texts()))
    assert [quote for quote, pattern in quotes().items() if not pattern.search(texts)] == []


def test_troubleshooting_has_every_warning_and_refusal():
    patterns = quotes().values()
    expected = list(filter(needs_a_row, messages()))
    assert sum(each.kind == "warning" for each in expected) > 20, "the source was not read"
    missing = [each for each in expected if not any(pattern.search(each.text) for pattern in patterns)]
    assert not missing, "Quote a few words of each in docs/troubleshooting.md:\n" + "\n".join(map(str, missing))
