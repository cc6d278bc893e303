"""/read leaves out what git ignores. Git itself is the reference."""

import random
import subprocess
from pathlib import Path

import pytest
from mlxmoe_chat.attachments import attach

from tests.support.chatting import chatting
from tests.support.running import refuses

FOLDERS = ["", "src/", "src/build/", "build/", "src/deep/er/", "my docs/"]
NAMES = ["a.py", "B.log", "keep.log", "#x", "é.txt"]
RULES = [
    "*.log", "!keep.log", "build/", "/build", "!build/", "/a.py", "src/*.py", "**/er", "src/**/a.py", "!a.py", "deep/*",
    "!deep/er/", "\\#x", "#x", "b.log", "[ab].*", "é.txt ", "my docs", "build/**", "!*/", "?.py",
]  # fmt: skip


def git(folder, *arguments):
    return subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True, text=True).stdout


def write(path, text="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    folder = tmp_path / "repository"
    write(folder / "main.txt")
    git(folder, "init")
    monkeypatch.chdir(folder)
    return folder


def test_random_rules_agree_with_git(repository, tmp_path):
    for folder in FOLDERS:
        write(repository / folder / "never-ignored")
        for name in NAMES:
            write(repository / folder / name)
    write(tmp_path / ".gitconfig", "[core]\nexcludesFile = ~/my-excludes\n")
    sources = [tmp_path / "my-excludes", *map(Path, [".git/info/exclude", ".gitignore", "src/.gitignore"])]
    rng = random.Random(0)
    for _ in range(60):
        for source in sources:
            line_end = rng.choice(["\n", "\r\n"])
            write(source, rng.choice(["", "\ufeff"]) + line_end.join(rng.sample(RULES, 3)))
        git(repository, "config", "core.ignorecase", rng.choice(["true", "false"]))
        for folder in (".", "src"):
            listed = git(repository, "ls-files", "-z", "--others", "--exclude-standard", folder).split("\0")
            expected = {name for name in listed if name and not name.endswith(".gitignore")}
            assert set(attach(folder).names) == expected, [source.read_text() for source in sources]


def test_a_worktree_and_a_repository_within_another(repository, tmp_path):
    git(repository, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "--allow-empty", "-m", "first")
    git(repository, "worktree", "add", worktree := tmp_path / "second")
    write(repository / ".git/info/exclude", "secret\n")
    git(repository, "config", "extensions.partialClone", "origin")
    write(tmp_path / ".config/git/ignore", "*.key\n")
    for name in ("secret", "a.key", "a.py", "inner/secret", "inner/own"):
        write(worktree / name)
    git(worktree / "inner", "init")
    write(worktree / "inner/.git/info/exclude", "own\n")
    assert attach(str(worktree)).names == ["second/a.py", "second/inner/secret"]


def test_a_folder_that_is_no_repository_and_no_git(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for name, text in {".gitignore": "secret", "secret": "text", "a.py": "text"}.items():
        write(tmp_path / "unzipped" / name, text)
    assert attach(str(tmp_path / "unzipped")).names == ["unzipped/a.py"]


async def test_what_is_ignored_is_listed_and_can_be_named(repository, talker):
    write(repository / ".gitignore", "build/\n*.yaml\n")
    for name in ("build/out.js", "secrets.yaml"):
        write(repository / name)
    with refuses("git ignores, such as secrets.yaml"):
        attach("*.yaml")
    assert (attach("secrets.yaml").names, attach("build").names) == (["secrets.yaml"], ["build/out.js"])
    async with chatting(talker) as user:
        await user.say("/read .")
        assert "next message: main.txt. Left out, as git ignores them: build, secrets.yaml." in user.prose


def test_a_name_that_a_mac_has_decomposed(repository):
    git(repository, "config", "core.precomposeunicode", "true")
    write(repository / ".gitignore", "r\u00e9sum\u00e9.txt")
    write(repository / "re\u0301sume\u0301.txt")
    assert attach(".").names == ["main.txt"]
