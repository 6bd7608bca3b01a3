"""The pages' templates, which escape all users' text."""

from pathlib import Path

import jinja2
from tqdm import tqdm

from asr_train.report.drawing import colour
from asr_train.storage.shareable import last_name, shareable_id

FOLDER = Path(__file__).parent


def template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(FOLDER)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(clock=tqdm.format_interval, last_name=last_name, shareable_id=shareable_id)
    environment.globals.update(colour=colour)
    return environment.get_template(name)
