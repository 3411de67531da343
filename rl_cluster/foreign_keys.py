"""The keys of RL Baselines3 Zoo, CleanRL and RLlib, and what each of them is here.

Their spelling would suggest the wrong keys of ours: `n_envs` is not `env`, and `clip_range` is not `clip_rewards`.
"""

_SAME_MEANING = {
    "algorithm": "algo run",
    "env": "env_id env_name",
    "env_kwargs": "env_config",
    "wrappers": "env_wrapper",
    "callbacks": "callback callbacks_class",
    "stop.steps": "n_timesteps total_timesteps timesteps_total num_env_steps_sampled_lifetime",
    "stop.return": "episode_reward_mean episode_return_mean",
    "stop.seconds": "time_total_s",
    "workers": "num_workers num_rollout_workers num_env_runners",
    "envs_per_worker": "num_envs_per_worker num_envs_per_env_runner",
    "cpus_per_worker": "num_cpus_per_worker num_cpus_per_env_runner",
    "gpus_per_worker": "num_gpus_per_worker num_gpus_per_env_runner",
    "rollout_steps": "n_steps num_steps rollout_fragment_length",
    "learning_rate": "lr",
    "critic_learning_rate": "critic_lr",
    "epochs": "n_epochs update_epochs num_sgd_iter num_epochs",
    "minibatch_size": "sgd_minibatch_size",
    "gae_lambda": "lambda lambda_",
    "clip": "clip_range clip_coef clip_param",
    "value_weight": "vf_coef vf_loss_coeff",
    "entropy_weight": "entropy_coeff",
    "max_grad_norm": "grad_clip",
    "normalize_advantages": "normalize_advantage norm_adv",
    "normalize_observations": "norm_obs",
    "normalize_returns": "norm_reward",
    "target_rate": "tau",
    "return_steps": "n_step",
    "warm_up_steps": "learning_starts num_steps_sampled_before_learning_starts",
    "epsilon": "exploration_final_eps end_e",
    "cg_iterations": "cg_max_steps",
    "network.hidden": "net_arch fcnet_hiddens",
    "network.activation": "activation_fn fcnet_activation",
    "network.shared": "vf_share_layers",
    "network.log_std": "log_std_init",
    "network.lstm_size": "lstm_cell_size lstm_hidden_size",
    "evaluation.episodes": "n_eval_episodes",
    "evaluation.every_steps": "eval_freq",
}
_OTHER_MEANING = {
    "n_envs num_envs": "that is workers times envs_per_worker here, so divide it among the workers",
    "batch_size": (
        "that is minibatch_size in Stable-Baselines3 and in CleanRL's off-policy methods; "
        "in CleanRL's PPO it is the steps behind an update, which is batch_steps"
    ),
    "train_batch_size train_batch_size_per_learner": (
        "that is batch_steps for a3c-ppo, workers times envs_per_worker times rollout_steps for ppo, and "
        "minibatch_size for a method with a replay buffer"
    ),
    "num_minibatches": "give minibatch_size, which is the steps of a batch divided by that number",
    "ent_coef": "that is entropy_weight here; sac has none, as it learns its temperature from number_entropy",
    "target_kl": (
        "that is kl_limit for trpo; PPO does not stop its epochs early here, and kl_target shortens later steps instead"
    ),
    "anneal_lr lr_schedule": "write `schedule: linear` for a step size that falls to 0",
    "entropy_coeff_schedule": "write `entropy_schedule: linear` for a weight that falls to 0",
    "normalize observation_filter": (
        "that is normalize_observations and normalize_returns here, and both are on unless you turn them off"
    ),
    "policy": "leave it out, as the network follows the spaces; for a recurrent one, write `network: {kind: lstm}`",
    "policy_kwargs model model_config": "the keys under network take its place, such as hidden and activation",
    "use_lstm": "write `network: {kind: lstm}`",
    "frame_stack": "add `{name: gymnasium.wrappers:FrameStackObservation, kwargs: {stack_size: …}}` to wrappers",
    "buffer_size replay_buffer_config": "replay_bytes takes its place, and is in bytes, not in steps",
    "train_freq train_frequency gradient_steps": "give updates_per_step, the gradient steps for each environment step",
    "training_intensity": "give updates_per_step, which is that number divided by minibatch_size",
    "target_update_interval target_network_frequency target_network_update_freq": (
        "target_period counts updates, not steps; with a replay buffer, target_rate takes its place"
    ),
    "exploration_fraction": "give exploration_steps, which is in steps and not a share of the budget",
    "target_entropy": "give number_entropy, which is for each number of an action and not for all of them together",
    "use_rms_prop": "write `optimizer: rmsprop`",
    "policy_lr q_lr actor_lr": "learning_rate takes its place, and in sac serves both the policy and the critics",
    "evaluation_duration": "give evaluation.episodes",
    "evaluation_interval": "give evaluation.every_steps, which is in steps and not in iterations",
    "device cuda num_gpus num_gpus_per_learner": "gpus_per_worker above 0 turns CUDA on",
    "training_iteration": "a run stops on stop.steps, stop.seconds or stop.return",
    "batch_mode": "write `rollout_steps: episode` for whole episodes",
    "exp_name": "name the run's folder with --out",
}
_NO_COUNTERPART = """
    use_sde sde_sample_freq use_sde_at_warmup clip_range_vf clip_vloss vf_clip_param kl_coeff use_kl_loss use_gae
    use_critic framework eager_tracing torch_deterministic capture_video track wandb_project_name wandb_entity
    save_model upload_model hf_entity verbose tensorboard_log log_level rms_prop_eps ortho_init noise_type noise_std
    policy_frequency policy_delay autotune alpha twin_q initial_alpha start_e exploration_initial_eps
    exploration_config optimize_memory_usage replay_buffer_class replay_buffer_kwargs vec_env_wrapper clip_actions
    normalize_actions shuffle_sequences num_learners stats_window_size
"""
ADVICE = (
    {key: f"that is {ours} here" for ours, theirs in _SAME_MEANING.items() for key in theirs.split()}
    | {key: advice for theirs, advice in _OTHER_MEANING.items() for key in theirs.split()}
    | dict.fromkeys(_NO_COUNTERPART.split(), "it has no counterpart here, so leave it out")
)


def foreign_advice(key: str) -> str | None:
    """RLlib puts a group before some names, as in `env_runners/episode_return_mean`."""
    return ADVICE.get(key.rpartition("/")[2])
