"""`paceline run-batch`."""

import asyncio
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.commands.support.options import progress_bar, with_settings
from paceline.config import ENGINE_SETTINGS, Settings
from paceline_workers.errors import PacelineError

if TYPE_CHECKING:
    from paceline.commands.support.batch_files import BatchRequest, Results

logger = logging.getLogger(__name__)


@with_settings("served_model_name", "lora_modules", *ENGINE_SETTINGS, "strict_requests")
def run_batch(
    settings: Settings,
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", help="JSON Lines, one request on each.")
    ],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="The results that it lacks are appended.")
    ],
) -> None:
    """Answer a file in OpenAI's batch format, without Ray. Run it again to resume."""
    from paceline.commands.support.batch_files import open_results, read_requests

    requests = read_requests(input_file)
    with open_results(output_file, requests) as results:
        if results.statuses:
            logger.info("%d of %d requests are already done", len(results.statuses), len(requests))
        if len(results.statuses) < len(requests):
            asyncio.run(_run(settings, requests.values(), results))
    refused = sum(status != 200 for status in results.statuses.values())
    logger.info("%s has %d results, %d of them errors", output_file, len(results.statuses), refused)
    if lacking := len(requests) - len(results.statuses):
        count = f"{lacking} request{'s' * (lacking > 1)}"
        raise PacelineError(f"the engine failed on {count}, which another run would try again")


async def _run(
    settings: Settings, requests: Collection["BatchRequest"], results: "Results"
) -> None:
    from paceline.http.offline import OfflineApi
    from paceline.serving.local import local_frontend

    async def work(waiting: Iterator["BatchRequest"]) -> None:
        for request in waiting:
            status, body = await api.post(request.url, request.body)
            if status < 500:  # Any other failure is not the request's, so a later run tries again.
                results.add(request, status, body)
            bar.advance(progress)

    unlimited = settings.model_copy(update={"max_queued_requests": 2**31})
    async with local_frontend(unlimited) as frontend:
        api, served = OfflineApi(frontend, settings), frontend.models.names
        asked = [each.body.get("model") for each in requests]
        if not any(name in (None, *served) for name in asked):
            raise PacelineError(
                f"the requests ask for the model {asked[0]!r}, and this is {served[0]!r}. "
                "Name that model, or give its name with --served-model-name"
            )
        waiting = (each for each in requests if each.custom_id not in results.statuses)
        with progress_bar() as bar:
            progress = bar.add_task("Requests", total=len(asked), completed=len(results.statuses))
            # Twice a batch, so that the engine never waits for a prompt to be tokenised.
            workers = min(2 * settings.max_num_seqs, len(asked))
            await asyncio.gather(*(work(waiting) for _ in range(workers)))
