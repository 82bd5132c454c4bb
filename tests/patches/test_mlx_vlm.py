"""mlx-vlm's server through its launch command."""

import openai
import pytest
from support import FIXSERVE, MLX_VLM_RELEASES, eventually, started
from tiers import releases

from fixserve_compat.mlx_vlm.serving import ask, question, tiny_gemma
from fixserve_compat.workloads.killing import restarts
from fixserve_patches.mlx_vlm.backend import MlxVlm


@pytest.mark.parametrize("version", releases(MLX_VLM_RELEASES))
def test_every_fix_applies_and_the_openai_client_works(testbed, tmp_path, version):
    with testbed(version, "mlx-vlm").unpatched() as lab:
        launch = (FIXSERVE, "--strict", "--python", lab.environment.python, "mlx-vlm")
        body = question(lab, "Hi", "wide.jpg")
        with started(
            tmp_path, *launch, "--host", "127.0.0.1", "--model", tiny_gemma(lab)
        ) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
            text = client.chat.completions.create(**body).choices[0].message.content
            chunks = client.chat.completions.create(**body, stream=True)
            streamed = "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)
            assert streamed.strip() == text.strip() != ""
            with pytest.raises(openai.BadRequestError, match="image"):
                client.chat.completions.create(**question(lab, "Hi", "data:image/png;base64,AA=="))

            def leave():
                raise OSError

            def steps():
                return server.get("/fixserve/status").events[0]["steps"]

            ask(server, body | {"stream": True, "max_tokens": 100_000}, leave)
            assert ask(server, body).text.strip() == text.strip()
            assert restarts(server) == 0
            seen = [None]
            eventually(lambda: seen.append(steps()) or seen[-1] == seen[-2], pause=0.5)


def test_a_rank_gets_no_gateway():
    assert MlxVlm([], [], {}).wants_gateway()
    assert not MlxVlm([], [], {"MLX_RANK": "0"}).wants_gateway()
