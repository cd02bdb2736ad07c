"""Checking that Trainer still has the private hooks that PDD stands on."""

import inspect

import transformers

_HOOKS = {
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
    "start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    "_save_checkpoint": "model trial",
    "_load_rng_state": "checkpoint",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    "_get_output_dir": "trial",
}


def check_hooks(trainer_class: type) -> None:
    for name, parameters in _HOOKS.items():
        hook = getattr(transformers.Trainer, name, None)
        if hook is None or list(inspect.signature(hook).parameters) != ["self", *parameters.split()]:
            raise RuntimeError(
                f"Trainer.{name} has changed in transformers {transformers.__version__}, and PDD depends on it. "
                "Upgrade hf_pdd, or install transformers 5.27."
            )
    for owner in trainer_class.__mro__:
        loop = vars(owner).get("_inner_training_loop")
        # A method that neither runs the rounds nor hands on to another loop is a copy of an older one.
        if loop and not {"_run_epoch", "_inner_training_loop"} & set(inspect.unwrap(loop).__code__.co_names):
            raise RuntimeError(
                f"{owner.__name__} has a training loop of its own (_inner_training_loop), which would skip PDD. "
                "Call super() there, or move its changes into training_step or a callback."
            )
