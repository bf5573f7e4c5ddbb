"""WeightedGRPOTrainer, in the real TRL, on a model whose every output can be listed."""

import copy
import dataclasses
import itertools

import jax
import numpy as np
import pytest
import tokenizers

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]
trl = pytest.importorskip("trl")

import datasets  # noqa: E402
import peft  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from cpsbs_jax.integrations.trl import REFUSED, WeightedGRPOTrainer  # noqa: E402

WORDS, END, LIMIT, GROUP, BETA = ["</s>", "a", "b"], 0, 2, 8, 0.3
OUTPUTS = [[END], *map(list, itertools.product((1, 2), range(3)))]  # 7, so one slot stays empty
PROMPTS = ["a b", "b a b"]


def count_a(completion_ids, **_):
    return [ids.count(1) + 0.3 * (ids[0] == 2) for ids in completion_ids]


def ends(completion_ids, **_):
    return [None if ids[0] == END else float(ids[-1] == END) for ids in completion_ids]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("three_tokens")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.save_pretrained(path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    # It names no end token, so that only the tokenizer's ends a completion.
    config = transformers.LlamaConfig(
        vocab_size=3, num_hidden_layers=1, initializer_range=0.3, eos_token_id=None, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


@pytest.fixture
def build(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")

    def trainer(kind=WeightedGRPOTrainer, rewards=count_a, prompts=PROMPTS, given=(), **changes):
        """One step of plain descent at rate 1, in four parts, on a model that has moved."""
        settings = {"num_generations": GROUP, "max_completion_length": LIMIT, "max_steps": 1}
        settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
        settings |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "beta": BETA}
        settings |= {"lr_scheduler_type": "constant", "bf16": False, "use_cpu": True}
        settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none"}
        config = trl.GRPOConfig(str(tmp_path), disable_tqdm=True, **settings | changes)
        data = datasets.Dataset.from_dict({"prompt": prompts})
        made = kind(str(folder), rewards, config, data, eval_dataset=data, **dict(given))
        torch.manual_seed(1)
        for weight in trained_weights(made.model):
            weight.data += 0.1 * torch.randn_like(weight)
        return made

    return trainer


def trained_weights(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def step_of(trainer):
    before = torch.nn.utils.parameters_to_vector(trained_weights(trainer.model)).detach()
    trainer.train()
    return before - torch.nn.utils.parameters_to_vector(trained_weights(trainer.model)).detach()


def token_log_probs(model, prompt, output, temperature):
    ids = [WORDS.index(word) for word in prompt.split()] + output
    logits = model(input_ids=torch.tensor([ids])).logits[0, -len(output) - 1 : -1]
    return (logits.double() / temperature).log_softmax(-1)[range(len(output)), output]


def standardised(values, p, scale=True):
    p = p * ~np.isnan(values) / (p * ~np.isnan(values)).sum()
    gap = values - np.nansum(p * values)
    return gap / (np.sqrt(np.nansum(p * gap**2)) + 1e-4) if scale else gap


def exact_advantages(config, functions, p):
    """[prompts, outputs], from the true means and spreads."""
    rewards = np.array([function(OUTPUTS) for function in functions], float)
    weights = np.array(config.reward_weights or [1.0] * len(functions))[:, None]
    if config.multi_objective_aggregation == "normalize_then_sum":
        parts = [[standardised(reward, row) for reward in rewards] for row in p]
        return standardised(np.nansum(weights * parts, axis=1), p)
    total = np.nansum(weights * rewards, axis=0)
    gaps = np.array([standardised(total, row, config.scale_rewards == "group") for row in p])
    spread = np.sqrt(
        np.average((total - np.average(total, weights=p.sum(0))) ** 2, weights=p.sum(0))
    )
    return gaps / (spread + 1e-4) if config.scale_rewards == "batch" else gaps


def exact_step(trainer, start, functions):
    """The gradient of the loss's terms, summed by probability; and the figures that it logs."""
    config, model = trainer.args, trainer.model
    now, old = (
        [token_log_probs(each, x, y, config.temperature) for x in PROMPTS for y in OUTPUTS]
        for each in (model, start)
    )
    p = np.exp([each.sum().item() for each in now]).reshape(len(PROMPTS), -1)
    advantages, p = exact_advantages(config, functions, p).ravel(), p.ravel() / len(PROMPTS)
    counted = np.array([y[-1] == END or not config.mask_truncated_completions for y in OUTPUTS] * 2)
    lengths = np.array(list(map(len, now))) * counted
    loss, kl = 0, 0
    for i in np.flatnonzero(counted):
        ratio, gap = (now[i] - now[i].detach()).exp(), old[i].detach() - now[i]
        penalty = (gap.exp() - gap - 1) * (ratio if config.use_bias_correction_kl else 1)
        # At a ratio of 1, vespo's weight is 1, and sapo's gate has the slope 1.
        terms = (-advantages[i] * ratio + config.beta * penalty).sum()
        divisors = {"grpo": lengths[i], "sapo": lengths[i], "dr_grpo": LIMIT, "luspo": 1}
        loss = loss + p[i] * terms / divisors.get(config.loss_type, p @ lengths)
        kl += p[i] * penalty.sum().item() / (p @ lengths)
    gradient = torch.autograd.grad(loss, trained_weights(model))
    figures = {"kl": kl, "rewards/count_a/mean": p @ (count_a(OUTPUTS) * 2)}
    figures["completions/clipped_ratio"] = p @ ([y[-1] != END for y in OUTPUTS] * 2)
    return torch.cat([each.flatten() for each in gradient]), figures


LOSS_TYPES = "dapo", "grpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"
CASES = [{"loss_type": name} for name in LOSS_TYPES] + [
    {"scale_rewards": "none", "temperature": 0.7, "use_bias_correction_kl": False},
    {"scale_rewards": "batch", "reward_weights": [1.0, 2.0]},
    {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1.0, 2.0]},
    {"mask_truncated_completions": True, "off_policy_mask_threshold": 0.5},
    {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    {"lora": True},
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case.values())))
def test_with_every_output_in_the_group_the_gradient_is_exact(build, folder, case):
    case = dict(case)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    given = {"peft_config": lora} if case.pop("lora", False) else {}
    functions = [count_a, ends] if "reward_weights" in case else [count_a]
    trainer = build(rewards=functions, given=given, **case)
    start = transformers.AutoModelForCausalLM.from_pretrained(folder)
    gradient, figures = exact_step(trainer, start, functions)
    assert gradient.abs().max() > 0.01 and figures["kl"] > 1e-5
    np.testing.assert_allclose(step_of(trainer), gradient, atol=1e-5)
    logged = trainer.state.log_history[0]
    assert {name: logged[name] for name in figures} == pytest.approx(figures, rel=1e-3)


def test_with_equal_weights_the_gradient_is_the_stock_trainers_but_for_n_minus_1(build):
    def rollouts(prompts, trainer):
        completions = [OUTPUTS[n % 5] for n in range(len(prompts))]
        ids = trainer.processing_class(prompts)["input_ids"]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}

    def large(**batch):  # so that the 1e-4 which is added to a spread does not show
        return [1e3 * reward for reward in count_a(**batch)]

    # Our advantages are larger by this, so the stock KL term is made smaller to match.
    factor, given = np.sqrt(GROUP / (GROUP - 1)), {"rollout_func": rollouts}
    stock = step_of(build(trl.GRPOTrainer, large, given=given, beta=BETA / factor))
    np.testing.assert_allclose(
        step_of(build(rewards=large, given=given)), factor * stock, atol=1e-5
    )
    assert stock.abs().max() > 0.01


@pytest.mark.parametrize(
    "setting", [{"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.7}, {"repetition_penalty": 3.0}], ids=str
)
def test_the_weights_are_those_of_the_distribution_that_transformers_samples(build, setting):
    trainer = build(**setting)
    drawn = trainer.rollout_func(PROMPTS[:1] * GROUP, trainer)
    ((name, value),) = setting.items()
    kinds = {"top_k": "TopKLogitsWarper", "top_p": "TopPLogitsWarper", "min_p": "MinPLogitsWarper"}
    process = getattr(transformers, kinds.get(name, "RepetitionPenaltyLogitsProcessor"))(value)
    for output, log_weight in zip(drawn["completion_ids"], drawn["log_weights"], strict=True):
        ids, log_prob = torch.tensor([drawn["prompt_ids"][0]]), 0
        for token in output:
            logits = process(ids, trainer.model(input_ids=ids).logits[:, -1])
            log_prob += logits.log_softmax(-1)[0, token].item()
            ids = torch.cat([ids, torch.tensor([[token]])], dim=1)
        assert log_weight == -np.inf or log_weight == pytest.approx(log_prob, abs=1e-4)


def test_a_longer_run_learns_compiles_only_at_first_and_resumes(build, tmp_path):
    compiled, by_step, widths = [], [], []

    def count(event, *_, **__):
        compiled.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    def counting(**batch):
        by_step.append(len(compiled))
        return count_a(**batch)

    prompts = [" ".join("ab"[n % 2] * n) for n in range(1, 40, 2)]
    settings = {"rewards": counting, "prompts": prompts, "max_steps": 8, "learning_rate": 0.1}
    settings |= {"num_generations": 4, "gradient_accumulation_steps": 2, "shuffle_dataset": False}
    settings |= {"save_strategy": "steps", "save_steps": 6, "bf16": True}
    whole = build(**settings)
    whole.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: widths.append(ids[0].shape[1])
    )
    jax.monitoring.register_event_duration_secs_listener(count)
    whole.train()
    jax.monitoring.unregister_event_duration_listener(count)
    assert by_step[0] > 0 and len(by_step) == 8 and by_step[1] == by_step[-1]
    assert widths.count(1) >= 8  # the sampler keeps its cache, though the trainer turns it off
    rewards = [entry["reward"] for entry in whole.state.log_history if "reward" in entry]
    assert np.mean(rewards[-2:]) > np.mean(rewards[:2]) + 0.2
    ended = copy.deepcopy(whole.model.state_dict())
    resumed = build(**settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-6"))
    torch.testing.assert_close(resumed.model.state_dict(), ended)
    assert resumed.evaluate()["eval_loss"] < np.inf


@pytest.mark.parametrize(
    "setting",
    [
        {"use_vllm": True},
        {"generation_kwargs": {"num_beams": 2}},
        {"entropy_coef": 0.1},
        {"top_entropy_quantile": 0.2},
        {"loss_type": "bnpo"},
        {"max_completion_length": None},
        {"temperature": 0.0},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_obeyed_is_refused_by_name(build, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        build(**setting)


def test_tools_and_another_version_of_trl_are_refused(build, monkeypatch):
    with pytest.raises(ValueError, match="cannot obey tools"):
        build(given={"tools": [len]})
    monkeypatch.setattr(trl, "__version__", "1.21.0")
    with pytest.raises(ValueError, match=r"needs TRL 1\.20, and this is 1\.21\.0"):
        build()


CLASSES = {
    "our sampler obeys it": """num_generations num_generations_eval max_completion_length
        temperature top_p top_k min_p repetition_penalty chat_template_kwargs""",
    "we weigh it": """beta use_bias_correction_kl loss_type scale_rewards reward_weights
        multi_objective_aggregation mask_truncated_completions""",
    "it acts on each rollout, in proportion to its advantage": """epsilon epsilon_high delta
        sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg
        vespo_lambda_neg importance_sampling_level off_policy_mask_threshold""",
    "it needs no weights": """model_init_kwargs trust_remote_code disable_dropout
        cast_lm_head_to_fp32 shuffle_dataset pad_to_multiple_of generation_batch_size
        steps_per_generation num_iterations sync_ref_model ref_model_mixup_alpha
        ref_model_sync_steps log_completions log_multimodal num_completions_to_print
        log_unique_prompts log_completions_hub_repo""",
    "it is refused where the model has a router": "router_aux_loss_coef",
    "TRL reads it only with something that we refuse": """ds3_gather_for_generation vllm_mode
        vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host
        vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization
        vllm_max_model_length vllm_tensor_parallel_size vllm_importance_sampling_correction
        vllm_importance_sampling_mode vllm_importance_sampling_clip_max
        vllm_importance_sampling_clip_min vllm_importance_sampling_cap entropy_coef_min
        entropy_coef_max entropy_coef_delta entropy_target max_tool_calling_iterations
        transformers_continuous_batching_config""",
}


def test_every_field_of_the_config_has_been_classed():
    ours, general = (
        {field.name for field in dataclasses.fields(kind)}
        for kind in (trl.GRPOConfig, transformers.TrainingArguments)
    )
    assert ours - general == {*" ".join(CLASSES.values()).split(), *REFUSED}
