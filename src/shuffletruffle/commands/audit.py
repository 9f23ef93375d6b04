"""The `audit` command and its options."""

__lazy_modules__ = [
    "shuffletruffle.analysis.saved_outputs",
    "shuffletruffle.auditing.audit",
    "shuffletruffle.auditing.options",
    "shuffletruffle.auditing.output",
    "shuffletruffle.models.external.config",
    "shuffletruffle.training.device",
]

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shuffletruffle.analysis.saved_outputs import OutputStore
from shuffletruffle.auditing.audit import run_audit
from shuffletruffle.auditing.options import AuditOptions, parse_data_options
from shuffletruffle.auditing.output import check_output_directory, format_summary, write_audit
from shuffletruffle.commands.options import ShareImages, Trust
from shuffletruffle.errors import UserError
from shuffletruffle.models.external.config import ModelOptions
from shuffletruffle.training.device import disable_malloc_trim

COLUMN_HELP = "The column's header, or its 1-based index."


def create_model_option(help_text: str) -> Any:
    return Option(help=help_text, rich_help_panel="Models. Each option overrides the model's own configuration")


def create_data_option(help_text: str, *flags: str) -> Any:
    return Option(*flags, help=help_text, rich_help_panel="Data and classes")


def handle_audit(
    models: Annotated[
        list[str],
        Argument(help="Each is a saved model, timm:NAME, torchvision:NAME, hf:REPOSITORY or file.py:function."),
    ],
    data: Annotated[
        str, Option(help="A directory of images, cifar10, cifar100, hf:REPOSITORY, an .npz, or parquet or tar files.")
    ],
    out: Annotated[Path, Option(help="The output directory for the report and its files.")] = Path("audit"),
    tests: Annotated[
        str | None,
        Option(help="The perturbations, such as g4,p16,noise10,g4+grey, or reliance. By default, four grids."),
    ] = None,
    solver: Annotated[
        Path | None,
        Option(help="A jigsaw solver's directory. Each model is also scored on the images that it restores."),
    ] = None,
    seed: Annotated[int, Option(help="The random seed of the perturbations.")] = 0,
    repeats: Annotated[int, Option(help="The number of draws of each random perturbation.")] = 1,
    save_logits: Annotated[bool, Option("--save-logits", help="Write every image's logits to logits.npz.")] = False,
    save_embeddings: Annotated[
        bool, Option("--save-embeddings", help="Write every image's embedding to embeddings.npz.")
    ] = False,
    bf16: Annotated[
        bool, Option("--bf16", help="Use bfloat16: faster on hardware that supports it. A few predictions change.")
    ] = False,
    trust: Trust = False,
    share_images: ShareImages = False,
    size: Annotated[int | None, create_model_option("The side length of the input, in pixels.")] = None,
    resize: Annotated[int | None, create_model_option("The shorter side's length before the center crop.")] = None,
    interpolation: Annotated[str | None, create_model_option("nearest, bilinear, bicubic or lanczos.")] = None,
    mean: Annotated[str | None, create_model_option("The channel means, such as 0.485,0.456,0.406.")] = None,
    std: Annotated[
        str | None, create_model_option("The channel standard deviations, such as 0.229,0.224,0.225.")
    ] = None,
    outputs: Annotated[str | None, create_model_option("logits, probabilities or embeddings.")] = None,
    checkpoint: Annotated[Path | None, create_model_option("A fine-tuned state dict: .pt or .safetensors.")] = None,
    checkpoint_key: Annotated[str | None, create_model_option("The state dict's key, if the file has several.")] = None,
    prompt: Annotated[str | None, create_model_option("For zero-shot models. By default, 'a photo of a {}.'")] = None,
    split: Annotated[str | None, create_data_option("A split's name, or all. By default, test or validation.")] = None,
    no_labels: Annotated[
        bool, create_data_option("Ignore labels, and count the predictions that change.", "--no-labels")
    ] = False,
    classes: Annotated[Path | None, create_data_option("A file that maps the data's classes to the models'.")] = None,
    class_order: Annotated[
        str | None, create_data_option("text or numeric: how class names sort into output indices.")
    ] = None,
    subset: Annotated[bool, create_data_option("Restrict predictions to the data's classes.", "--subset")] = False,
    probe: Annotated[str | None, create_data_option("knn: classify by the nearest training images.")] = None,
    labels: Annotated[Path | None, create_data_option("A table of the images' labels or splits.")] = None,
    image_column: Annotated[str | None, create_data_option(COLUMN_HELP)] = None,
    label_column: Annotated[str | None, create_data_option(COLUMN_HELP)] = None,
    split_column: Annotated[str | None, create_data_option(COLUMN_HELP)] = None,
    encoding: Annotated[str | None, create_data_option("The tables' encoding, such as shift_jis.")] = None,
) -> None:
    """Measure the accuracy that models lose on perturbed images. No project is needed."""
    model_options = ModelOptions(
        size=size,
        resize=resize,
        interpolation=interpolation,
        mean=parse_numbers(mean, "--mean"),
        std=parse_numbers(std, "--std"),
        outputs=outputs,
        checkpoint=checkpoint,
        checkpoint_key=checkpoint_key,
        prompt=prompt,
    )
    options = AuditOptions(
        tests=tests,
        seed=seed,
        repeats=repeats,
        class_map=classes,
        solver=solver,
        bf16=bf16,
        trust=trust,
        subset=subset,
        probe=probe,
        split=split,
        no_labels=no_labels,
        draws_attention=True,
        model=model_options,
        data=parse_data_options(labels, image_column, label_column, split_column, encoding, class_order),
    )
    disable_malloc_trim()
    with OutputStore(logits=save_logits, embeddings=save_embeddings) as store:
        check_output_directory(out, store)
        report_data = run_audit([*models], data, options, store)
        print(format_summary(report_data), end="\n\n", flush=True)
        print(f"The report is {write_audit(report_data, store, out, share_images=share_images)}")


def parse_numbers(text: str | None, option: str) -> list[float] | None:
    try:
        return None if text is None else list(map(float, text.split(",")))
    except ValueError as error:
        raise UserError(f"`{option}` takes comma-separated numbers, not {text!r}") from error
