"""Our own chat templates, for the models whose files lack one."""

from importlib import resources


def own_template(name: str) -> str:
    """The text of one of our templates: gpt-oss or gemma4."""
    return (resources.files(__package__) / "templates" / f"{name}.jinja").read_text("utf-8")
