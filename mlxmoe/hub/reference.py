"""How a model on the Hugging Face Hub is named, and where the cache has it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from huggingface_hub import constants, parse_hf_uri

from mlxmoe.files import write_atomically
from mlxmoe.formats.folders import MAX_DEPTH, file_names
from mlxmoe.hub.download import repo_folder

_NAME = r"\w[\w.+-]*"
_REVISION = rf"(?:refs/{_NAME}/)?{_NAME}(?:/{_NAME})*?"
_REFERENCE = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    rf"(?:@(?P<revision>{_REVISION})(?<!\.gguf))?"
    r"(?::(?P<variant>.+?)|/(?P<file>.+\.gguf))?"
    rf"(?(revision)|(?:@(?P<late_revision>{_REVISION})(?<!\.gguf))?)"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FILE_PAGE = re.compile(r"\.co/[^/]+/[^/]+/(blob|resolve|tree|raw|blame)/")
# The address of one of these stands for the model that it is part of.
_PART_OF_MODEL = re.compile(r"[^/]+\.(safetensors|json|jinja|model|md|txt)")


@dataclass(frozen=True)
class Reference:
    """A model on the Hub: owner/name, then any @revision, and :Q4_K_M, :file.gguf or /file.gguf for a GGUF model."""

    repo: str
    revision: str = "main"  # a branch, a tag, a commit, or such as refs/pr/3
    variant: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Reference | None":
        """The reference for a Hub id, or for the address of a model's page or file. None for any other text."""
        match = _REFERENCE.fullmatch(hub_id(text)) if len(text) < 1000 else None
        if not match or re.search(r"\.\.|--|\.(safetensors|gguf|bin)$", match["repo"]):
            return None
        revision = match["revision"] or match["late_revision"] or "main"
        if max(len(match["repo"]), len(revision)) > 200:  # each becomes a file's name
            return None
        return cls(match["repo"], revision, match["variant"] or match["file"])

    @property
    def place(self) -> str:
        """The repository and its revision, without the variant."""
        return self.repo if self.revision == "main" else f"{self.repo}@{self.revision}"

    def snapshot(self) -> Path | None:
        """The revision's folder in the cache, which may hold only some of its files."""
        return snapshot_in(repo_folder(self.repo), self.revision)

    def remember(self, commit: str) -> None:
        """Make this commit the one that the revision stands for from now on."""
        if commit != self.revision:
            write_atomically(repo_folder(self.repo) / "refs" / self.revision, commit)


def hub_id(text: str) -> str:
    """The Hub id for an address that was pasted from a browser, or for an hf:// one. Other text stays as it is."""
    if _REFERENCE.fullmatch(text) and not _FILE_PAGE.search(text):
        return text
    address = text.rstrip("/")
    try:
        uri = parse_hf_uri(address, endpoint=constants.ENDPOINT)
    except ValueError:  # not an address, or one with a quantization, as in hf://owner/name:Q4_K_M
        return address.removeprefix("hf://")
    if uri.type != "model":
        return text
    place = Reference(uri.id, uri.revision or "main").place
    # The Hub's viewer of GGUF files names its file in the query.
    file = parse_qs(urlsplit(address).query).get("show_file_info", [uri.path_in_repo])[0]
    return f"{place}:{file}" if file and not _PART_OF_MODEL.fullmatch(file) else place


def snapshot_in(folder: Path, revision: str) -> Path | None:
    """A revision's folder within a repository's folder in the cache, if it is there."""
    with suppress(OSError, ValueError):
        commit = revision if _COMMIT.fullmatch(revision) else (folder / "refs" / revision).read_text().strip()
        if commit.isalnum() and (folder / "snapshots" / commit).is_dir():
            return folder / "snapshots" / commit
    return None


def revisions_in(folder: Path) -> list[str]:
    """A cached repository's revisions: main, then its other names, then its commits."""
    names: list[str] = []
    with suppress(OSError):
        names = sorted(file_names(folder / "refs", MAX_DEPTH), key=lambda name: name != "main")
    return names + [path.name for path in sorted(folder.glob("snapshots/*")) if _COMMIT.fullmatch(path.name)]
