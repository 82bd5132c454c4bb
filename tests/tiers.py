"""Tests that are too long for the tier that they would be in. Each text is a part of their ids.

`make test` has 15 minutes on 2 cores, and all of CI has 60.
"""

FULL = [
    *(f"[mlx-lm.{name}-0.32.2]" for name in ("settle-caches", "graceful-decode", "token-int32")),
    *(f"[mlx-lm.{name}-0.32.2]" for name in ("draft-cache-split", "batch-probe", "kv-bits-layers")),
    *(f"[mlx-vlm.{name}-0.8.6]" for name in ("shared-batch", "batch-probe", "own-prefill")),
    *(f"[mlx-vlm.{name}-0.8.6]" for name in ("draft-settings", "gemma3n-positions")),
    "[llama-server.grammar-guard-9222]",
    "test_a_megabyte_is_read_only_a_few_times_over",
    "test_a_text_that_breaks_off_gives_only_whole_calls",
    "test_every_parameter_with_every_awkward_value",
    "test_a_short_run_leaves_no_difference_unclaimed[mlx-lm",
    "test_penalties_and_scores_are_the_same_on_a_hit_of_any_cache",
    "test_a_slow_gpu_is_left_alone_and_a_sick_or_hung_one_restarted[mlx-vlm]",
]
# CI has the same on another release or server, or a test that is much like it.
SLOW = [
    *("[llama-cpp.long-embeddings-0.3.16]", "[llama-server.long-embeddings-1!1.0.0]"),
    *("test_llama_cpp_python[deltanet-qwen2.5-vl", "test_llama_server[9222-dense]"),
    *("test_mlx_vlm[qwen3_vl]", "with_an_injected_vision_tower[llama]"),
    *(f"notes_a_tools[{name}]" for name in ("mlx-lm", "llama-server@9222")),
    *("for_a_model_that_only_sees[0.4.3]", "new_content_of_an_images_file[0.8.6]"),
    *(f"[llama-server.{name}-1!1.0.0]" for name in ("checkpoint-rescue", "grammar-guard")),
    *(
        f"[mlx-lm.{name}-0.30.7]"
        for name in ("checkpoint-rescue", "request-checks", "settle-caches")
    ),
    *(f"[mlx-lm.{name}-0.30.7]" for name in ("graceful-decode", "batch-probe")),
    *(f"[mlx-vlm.{name}-0.4.3]" for name in ("settle-caches", "request-checks", "choices")),
    *(f"[mlx-vlm.{name}-0.4.3]" for name in ("token-int32", "supervision")),
    *(f"[mlx-vlm.{name}-0.8.6]" for name in ("responses-api", "billing-line", "schema-check")),
    "[mlx-vlm.abandoned-requests-0.8.6]",
    "[mlx-vlm.gemma3n-positions-0.4.3]",
    *(f"[mlx-lm.{name}-0.32.2]" for name in ("own-top-logprobs", "nul-characters")),
    *(f"after_5000_steps[lfm2-batch-{version}]" for version in ("0.30.7", "0.31.2")),
    *(f"test_it_finds_the_known_faults_and_no_others[{name}" for name in ("mlx-lm", "mlx-vlm")),
    *(f"resume_from_one_checkpoint[{how}]" for how in ("batch-150000", "single-100MB")),
    "test_a_host_gives_the_right_replies_only_under_fixserve[vllm-mlx",
    *(
        f"that_llama_server_logs[{build}-{name}]"
        for build in ("9222", "1!1.0.0")
        for name in ("hybrid", "sliding-quantised", "sliding-draft", "mamba", "chunked")
    ),
    *("downloaded_at_the_start_is_bounded_too", "test_a_routers_models_share_the_bytes[9222]"),
    *(f"size_before_its_first_prompt[{name}]" for name in ("hybrid", "0.3.16")),
    *(f"cold_chat_on_{name}]" for name in ("mlx_lm[single", "llama_cpp[0.3.38")),
    *("cold_chat_on_llama_server[1!1.0.0]", "take_no_more_passes_than_one_after_the_other"),
    "test_a_killed_rank_comes_back",
    "test_it_notices_wrong_answers_and_deaths",
    "test_the_server_may_run_on_another_python[3.12]",
    "test_mlx_lm_after_random_edits[0.30.7",
    "test_smollm2_answers_the_official_client_and_a_short_form_of_that_chat",
    "test_an_own_model_with_a_fault_is_told_from_rounding",
    "in_each_api[mlx-vlm]",
    "of_each_api[mlx-vlm]",
]
