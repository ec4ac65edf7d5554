"""What this project's own commands may use of the shared module. Not a public interface."""

from .credentials import RawValue, read_secret_file
from .diagnosis.caa import LETS_ENCRYPT
from .diagnosis.findings import Finding, failure, ok, warning, worst
from .diagnosis.wildcards import hidden_hosts
from .errors import Misplaced, MissingKey, counted, printable
from .inspection import Inspector, inspect_files, without_repeats
from .names import (
    ancestors,
    below,
    challenge_name,
    digest_of,
    is_challenge_name,
    is_digest,
    parse_domain,
    parse_name,
    read_name,
    show,
)
from .service.api import MAX_SHOWN_CONTENT, Entry, Record, Zone
from .session import Session
from .settings import DEFAULT_CREDENTIALS, Endpoint, credentials_path, exposure, parse_setting
from .solver import session_of
from .switch import Switch
from .threads import Threads, hang_up
