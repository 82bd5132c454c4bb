"""Drives the stand-ins for oMLX and LM Studio's engine, inside the upstream's own Python."""

import sys
from importlib import import_module
from pathlib import Path

from fixserve_compat.apps import inside_lm_studio
from fixserve_compat.mlx_lm.inside.driver import load, some_tokens

LIKED = 77
sys.path.append(str(Path(__file__).with_name("stand_ins")))


def chooses_a_penalised_token(folder, tokens_back, every):
    request = import_module("omlx.request").Request
    scheduler = import_module("omlx.scheduler").Scheduler(load(folder))
    prompt = [*some_tokens(9), LIKED, *some_tokens(tokens_back, 1)]
    return scheduler.first_token(request(prompt, 100.0), LIKED, every) == LIKED


def on_the_engine(scene, *arguments):
    return getattr(inside_lm_studio, scene)(*arguments)
