import pytest
import yaml
from hf_pdd.recipes import cifar10, image_classification, imagenet, svhn

from hf_pdd.runner import Settings, train


def settings(*argv, recipe=cifar10.RECIPE):
    return Settings.from_argv(recipe, argv)


def config(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return "--config", str(tmp_path / "run.yaml")


def test_flags_beat_yaml_which_beats_the_protocol_and_the_recipe(tmp_path):
    text = "protocol: paper\nlearning_rate: 1e-4\nseed: 1\neval_strategy: no\nlabel_column: 007\nthreshold: .9\n"
    text += "model_args: {drop_rate: 0.5}\nreport_to: []\nlr_scheduler_kwargs: {last_epoch: -1}\n"
    read = settings("--seed", "2", *config(tmp_path, text), "--flip")
    args = read.training_arguments({})

    assert (args.seed, args.learning_rate, args.eval_strategy) == (2, 1e-4, "no")
    assert (args.per_device_train_batch_size, args.optim) == (32, "sgd")
    assert args.lr_scheduler_kwargs == {"last_epoch": -1}
    assert (read.options.flip, read.options.shift, read.options.label_column) == (True, 0, "007")
    assert read.options.timm_arguments() == {"drop_rate": 0.5}
    assert (read.pdd_config.rule, read.pdd_config.threshold) == ("paper", 0.9)


@pytest.mark.parametrize(
    ("argv", "text", "message"),
    [
        (["--treshold", "0.9"], "", "Did you mean --threshold"),
        (["--num_train_ep=3"], "", "Did you mean --num_train_epochs"),
        (["--epochs", "3"], "", "Did you mean --num_train_epochs"),
        (["--lokr_r", "3"], "", r"--lokr_r\.( Did you mean --lora_r\?)?$"),
        (["--top_p", "3"], "", r"--top_p\.$"),
        (["--do_predict"], "", "Remove --do_predict.*hf-pdd predict"),
        (["--do_eval", "false"], "", "Remove --do_eval"),
        (["--lora_alpha", "4"], "", "needs --lora_r"),
        (["--crop_area", "0", "--crop_probability", "0.5"], "", "needs --crop_area"),
        ([], "learing_rate: 1", "unknown key learing_rate. Did you mean learning_rate"),
        ([], "seed: 1.5", "invalid seed"),
        ([], "optim: sdg", "invalid optim"),
        ([], "- seed", "name: value"),
        ([], "seed: [", "not valid YAML"),
        (["--protocol", "papre"], "", "paper"),
        (["--rule", "paper", "--budget", "0.5"], "", "Remove budget"),
        (["--train_fraction", "90"], "", "at most 1"),
        ([], "start_size: 128", "unknown key start_size"),
        (["--model_args", "drop_rate=1"], "", "must be JSON"),
        (["--model", "resnet81"], "", "Did you mean resnet18"),
        (["--auto_augment", "strong"], "", "no auto_augment policy"),
        (["--dataset", "/no/such/folder"], "", "does not exist"),
        (["--dataset", "ILSVRC/imagenet-1k"], "", "accept its terms at https://huggingface.co/datasets/ILSVRC"),
    ],
)
def test_a_mistake_ends_with_its_cause(tmp_path, argv, text, message):
    with pytest.raises(SystemExit, match=message):
        train(cifar10.RECIPE, [*argv, *config(tmp_path, text)])
    assert not (tmp_path / "runs").exists()


def test_saved_settings_and_the_command_repeat_the_run_without_the_token(tmp_path):
    first = settings(
        *config(tmp_path, "protocol: paper\nhub_token: hf_secret\nmodel_args: {drop_rate: 0.5}"), "--flip"
    )
    saved = yaml.safe_dump(first.resolved())

    assert "hf_secret" not in saved + " ".join(first.command())
    assert settings(*config(tmp_path, saved)).resolved() == first.resolved()
    assert settings(*first.command()[3:]).resolved() == first.resolved()


def test_only_the_recipes_learning_rate_is_scaled_with_the_batch():
    def rate(*argv):
        batch = "--per_device_train_batch_size", "32", "--gradient_accumulation_steps", "4"
        return settings(*batch, *argv, recipe=imagenet.RECIPE).training_arguments({}).learning_rate

    assert rate() == 0.05
    assert rate("--learning_rate", "0.3") == 0.3
    assert rate("--learning_rate", "0.3", "--base_batch_size", "64") == 0.6
    assert rate("--protocol", "paper") == 0.01


def test_another_data_set_does_not_inherit_the_recipes_configuration():
    assert settings(recipe=svhn.RECIPE).options.dataset_config == "cropped_digits"
    assert settings("--dataset", "mine", recipe=svhn.RECIPE).options.dataset_config is None


def test_help_is_short_and_trainers_flags_come_behind_a_second_option(capsys):
    with pytest.raises(SystemExit):
        train(cifar10.RECIPE, ["--help"])
    short = capsys.readouterr().out
    assert {"--cache_size", "--swapout_rounds", "--help_trainer", "dataset=uoft-cs/cifar10"} <= {*short.split()}
    assert len(short.splitlines()) < 70 and "--adam_beta1" not in short
    with pytest.raises(SystemExit):
        train(cifar10.RECIPE, ["--help_trainer"])
    assert "--adam_beta1" in capsys.readouterr().out


@pytest.mark.parametrize(("given", "expected"), [({}, 0.5), ({"crop_area": 0.0}, 1), ({"crop_area": 0.08}, 1)])
def test_a_recipes_crop_probability_goes_with_its_crop_area(given, expected):
    settings = Settings(image_classification.RECIPE, dataset="photos", **given)

    assert settings.options.crop_probability == expected
    assert Settings(image_classification.RECIPE, **settings.resolved()).options == settings.options
