"""The layout of the data in Redis. docs/service.md lists each key's fields.

Stored data outlives the code that wrote it. A new key or an optional field may be added freely; any other change
needs a new FORMAT_VERSION, and code that still reads the old one.
"""

FORMAT_VERSION = 1

FORMAT = "shardforge:format"
JOBS = "shardforge:jobs"
JOB_SEQUENCE = "shardforge:job-sequence"
OPEN_BUILDS = "shardforge:open-builds"
CHANGES = "shardforge:changes"
QUEUE = "shardforge:queue"
OFFERS = "shardforge:offers"
WORKERS = "shardforge:workers"


def queue(lane: str) -> str:
    return QUEUE if lane == "cpu" else f"{QUEUE}-{lane}"


def job(job_id: str) -> str:
    return f"shardforge:job:{job_id}"


def build(build_id: str) -> str:
    return f"shardforge:build:{build_id}"


def dumps(build_id: str) -> str:
    return f"shardforge:dumps:{build_id}"


def cache(cache_key: str) -> str:
    return f"shardforge:cache:{cache_key}"


def blob(digest: str) -> str:
    return f"shardforge:blob:{digest}"


def upload(upload_id: str) -> str:
    return f"shardforge:upload:{upload_id}"
