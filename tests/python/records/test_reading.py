"""The forms of file that hold a record."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_records import OTHER, edit, page, records, to_yaml

from tailfuse.cli import main
from tailfuse.records import digests, reading, runs


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_every_form_reads_as_the_same_run(bundle, encoding):
    bare = bundle["runs"][0]
    digest = digests.digest(bare["run"])
    # As the registry's YAML has it: a bare date, and an exponent without a point.
    as_yaml = re.sub(r"observedAt: '(.*)'", r"observedAt: \1", to_yaml(bare))
    assert re.search(r"observedAt: \d", as_yaml)
    assert ": 1e-05" in as_yaml
    forms = {
        "bundle.json": json.dumps(bundle),
        "bundle.yml": to_yaml(bundle),
        "bare.json": json.dumps(bare, indent=2, ensure_ascii=False),
        "json.yaml": json.dumps(bare),
        "bare.txt": as_yaml,
        "page.txt": page(json.dumps(bare, indent=0), digest),
        "yaml-page.txt": page(as_yaml, digest),
        "buttons.txt": page(f"\nShow manifestHide manifest\n{json.dumps(bare)}", digest),
        "title.txt": f"PyTorch eager\n\n{json.dumps(bare, indent=2)}",
        "footer.txt": f"{json.dumps(bare)}Cite this record\nReport an issue with this run",
        "commented.yaml": f"# Canonical manifest\n---\n{as_yaml}# The end.\n...\n",
        "flow.yaml": f"{json.dumps(bundle)} # In flow style.",
        "flow.txt": f"---\n{json.dumps(bundle, indent=1)}",
        "tabs.yaml": json.dumps(bundle, indent="\t"),
        "bundle": json.dumps(bundle, indent="\t"),
        "bundle.txt": to_yaml(bundle),
        "unquoted.txt": "{run" + json.dumps(bare).removeprefix('{"run"'),
        "heading.txt": f"Canonical manifest\n{json.dumps(bare)}",
    }
    for name, text in forms.items():
        Path(name).write_text(text, encoding, newline="\r\n")
        assert runs.load(Path(name)).runs[0].digest == digest
    assert main(["records", "verify", *forms]) == 0


def test_yaml_gives_only_the_values_of_json(tmp_path):
    (path := tmp_path / "values.yaml").write_text("a: [2026-03-05, no, 1:30, =, <<, 010, 1e-05]")
    assert reading.read(path)[0] == {"a": ["2026-03-05", "no", "1:30", "=", "<<", 10, 1e-05]}
    path.write_text(json.dumps({"é": "\U0001f680"}))
    assert reading.read(path)[0] == {"é": "\U0001f680"}


@pytest.mark.parametrize("name", ["run.json", "run.txt", "run.yaml"])
@pytest.mark.parametrize(
    "form",
    [
        "// My run\n{wrong}",
        "# My run\n{wrong}",
        "---\n{wrong}",
        "My run\n{wrong}",
        "Canonical manifest\n{wrong}\nCite this record",
        "// My run\n{bare}",
        "/* My run */\n{bare}",
        "Two lines\nof notes\n{bare}",
        "{bare}\n// My run",
        "{bare} and more",
        "{bare} and {wrong}",
        "{bare}\n{bare}",
        "{bare}\n---\n{yaml}",
        "{yaml}---\n{yaml}",
        "{yaml}{yaml}",
        "{yaml}and more",
        "{wrong}\n{page}",
        "{yaml}{page}",
        "{page}{page}",
        "{page}{wrong}",
        "{page}{yaml}",
        "Title\n{bare}\nand more",
        "Canonical manifest\nand more\n{bare}",
        "Canonical manifest\n{yaml}extra: 1\nCite this record",
        "Canonical manifest\n{yaml}Cite this record\n{yaml}",
    ],
)
def test_a_file_that_would_be_read_in_part_does_not_verify(bundle, capsys, name, form):
    bare = bundle["runs"][0]
    wrong = edit(bundle | {"runs": [bare]}, "implementations[0].projectSlug", "nobody")
    parts = {"bare": json.dumps(bare, indent=1), "wrong": json.dumps(wrong, indent=1)}
    parts["page"] = page(parts["bare"], digests.digest(bare["run"]))
    Path(name).write_text(form.format(**parts, yaml=to_yaml(bare)))
    assert f"{name}: ok" not in records(capsys, "verify", name, status=1)


def test_a_comment_in_a_json_file_is_named(bundle, capsys):
    Path("run.json").write_text(f"\n# My run\n{json.dumps(bundle)}")
    assert "line 2: JSON has no comments" in records(capsys, "verify", "run.json", status=1)


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 30}]\n" for i in range(9))
BAD_FILES = [
    (b"", "is empty"),
    (b'{"runs": [{"run": {"kind": "Bench', "line 1: the JSON is cut short"),
    (b'{"runs": [],\n"x" 1,\n"y": 2}', "line 2: the JSON is malformed"),
    (b'{"runs": []}{"runs": []}', "more text follows the JSON"),
    (b'{"runs": [], "runs": []}', "the key 'runs' appears twice"),
    (b"runs: []\nruns: []", "the key 'runs' appears twice"),
    (b'{"runs": [NaN]}', "runs[0]: is not a finite number"),
    (b'{"runs": [' + b"9" * 5000 + b"]}", "runs[0]: is not a finite number"),
    (b'{"runs": [9007199254740993]}', "runs[0]: is too large an integer"),
    (b'{"runs": [null]}', "runs[0]: is null"),
    (b'{"runs": ["\\ud800"]}', "runs[0]: is not valid Unicode"),
    (b'{"runs": ' + b"[" * 100_000, "is nested more than 32 levels deep"),
    (b"runs:\n" + b"- " * 100_000, "is nested more than 32 levels deep"),
    (b"runs: &a [*a]", "is nested more than 32 levels deep"),
    (BOMB.encode(), "is too large: it holds more than"),
    (b"runs: !!python/name:os.getcwd", "could not determine a constructor"),
    (b"runs: !!str {!!value =: a, b: c}", "expected a scalar node"),
    (b"runs: !!binary AAAA", "runs: has a YAML type that JSON lacks"),
    (b"runs: !!set {a}", "runs: has a YAML type that JSON lacks"),
    (b"runs: !!int many", "the YAML is malformed"),
    (b"%YAML 1.3\n---\nruns: []", "the YAML is malformed"),
    (b"runs: []\nprojects: [a", "line 2: the YAML is malformed or cut short"),
    (b'Title\n\n{"run": 1,\n"x" 1}', "line 4: the JSON is malformed"),
    (b'Title\n{"runs": []}', "is a page, but holds no {run, protocol, environment} record"),
    (b'{"run":\n1}\nCite this record\nrun:', "line 4: 'run:' belongs to another record"),
    (b"[1]: 2", "a key is not text"),
    (b"\x89PNG\r\n", "not UTF-8 or UTF-16 text"),
    ('{"runs": []}'.encode("utf-16")[:-1], "not UTF-8 or UTF-16 text, or cut short"),
    (b"Some other page", "holds neither a bundle nor"),
    (b'{"runs": []}', "holds neither a bundle's manifests nor"),
]


@pytest.mark.parametrize(("content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_names_the_cause(content, message, tmp_path, capsys):
    (path := tmp_path / "bad.txt").write_bytes(content)
    shown = records(capsys, "show", path, status=1)
    assert shown.startswith(f"tailfuse: error: {path}: ")
    assert message in shown


def test_an_oversized_file_is_refused_unparsed(tmp_path, capsys):
    for size, message in ((reading.LARGEST_FILE, "32 MiB"), (reading.LARGEST_YAML, "4 MiB")):
        (path := tmp_path / "large.yaml").write_bytes(b"#" * (size + 1))
        assert message in records(capsys, "show", path, status=1)


def test_a_record_cut_short_is_refused(bundle):
    text = page(json.dumps(bundle["runs"][0], indent=1), OTHER)

    @given(st.integers(0, text.rindex("}")))
    def check(length):
        Path("cut.txt").write_text(text[:length])
        assert main(["records", "show", "cut.txt"]) == 1

    check()
