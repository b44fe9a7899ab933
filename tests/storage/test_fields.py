"""Format 1: the name and the default of each stored field. Only ever add to this table."""

import pytest

import noexcuses

FIELDS = {
    "FIXED": """
        after=() args=() backoff=0 caller=() claim= closed=False config=/etc/noexcuses.conf cwd=
        delay=3600 env=() expire=0 fired=0.0 ignored=() inherited=False jitter=0 latest=False
        limits=() line= lock= mindelay=60 minutes=() mirror= nice=0 no_capability=() no_group=()
        no_new_privs=False notify= ok= once=False once_name= pwd= scheduler= securebits=0
        shell=() shell_env=() silent=False skip_if_busy=False started=0.0 stderr=(stdout,)
        stdin_offset= stdin_path= stdout=(keep,) text= timeout=0 umask=18 user=
        max_attempts=0 flock= inherits=False file_env=() unset=()
    """,
    "PROGRESS": """
        alive=0.0 attempts=0 began=0.0 boot= born=0.0 by_daemon=False cursor=0 daemon=False
        due=0.0 failures=0 first_call=0 former=() got_yes=False held= holder= host= id= input=
        input_read=0 input_size=0 interrupted=False job=0 job_born=0.0 leftover=0 machine=
        machine_id= moment= note= outcome= owes_rest=False parked=False pid=0 piped=False queue=
        reboots=0 scheduled=0 serial=0 stamps=() status=0 stopped=False trouble= vouched=False
        wrote=0.0
    """,
    "ENTRY": """
        attempt=0 boot= by= by_daemon=False claim= cwd= event= fired=0.0 id= inherited=False
        interrupted=False line= machine= mirrored=False once_name= output=() pid=0 previous=0.0
        pwd= reason= scheduled=0 started=0.0 took=0.0 written=0.0
    """,
    "SCHEDULER": """
        boot= born=0.0 config= crontab= folder= host= path= pid=0 secret= socket= streams=()
        zone=
    """,
    "PAUSE": "host= machine= match= since=0.0 skip=False until=0.0 user=",
    "CURSOR": """
        guarded=False instant=0 key= number=0 passed=0 retired=False source=
        unsettled=() when= zone= identity= former_keys=() former_zone= rezoned=0
    """,
    "FLEET": """
        attempts=0 ended=0 expires=0 failures=0 holder= patience=0.0 serial=0 state= tried=()
    """,
}


@pytest.mark.parametrize("name", FIELDS)
def test_the_fields_keep_their_names_and_defaults(name):
    rows = getattr(noexcuses, f"{name}_CODEC").rows
    words = [f"{wire}={default}".replace("'", "") for wire, _, default in rows]
    assert sorted(words) == sorted(FIELDS[name].split())


def test_an_entry_begins_with_its_id_and_ends_with_its_event():
    first, *_, last = (wire for wire, _, _ in noexcuses.ENTRY_CODEC.rows)
    assert (first, last) == ("id", "event")
