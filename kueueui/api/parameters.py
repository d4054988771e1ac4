"""The time parameters that several endpoints share. `kueueui.time_ranges` parses them."""

from typing import Annotated

from ninja.params.functions import Query

from kueueui.time_ranges import TIME_FORMATS

From = Annotated[str, Query(alias="from", description=f"The start, such as {TIME_FORMATS}.")]
To = Annotated[str, Query(description="The end, which is not included. The default is now.")]
At = Annotated[str, Query(description=f"The moment, such as {TIME_FORMATS}.")]
