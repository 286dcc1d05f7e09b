import subprocess
import sys
import time
from contextlib import closing

from chirpwatch.stream.messaging.kafka_clients import KafkaClientFactory
from chirpwatch.stream.online.checkpoint import StateTopic
from chirpwatch.stream.online.leader_election import LEASE_SECONDS, LeaderElection
from support.run_process import wait_until

STANDBY_CODE = """
import sys, time
from chirpwatch.stream.messaging.kafka_clients import KafkaClientFactory
from chirpwatch.stream.online.leader_election import LeaderElection
LeaderElection(KafkaClientFactory(sys.argv[1]), *sys.argv[2:])
time.sleep(2)
print("standing by", flush=True)
time.sleep(60)
"""


def test_standby_crash_and_return_does_not_expire_the_lease(broker, topics):
    client_factory, group = KafkaClientFactory(broker), topics["H1"]
    topic = StateTopic(client_factory, group).topic
    with closing(LeaderElection(client_factory, group, topic)) as leader:
        term = wait_until(lambda: leader.term)
        command = [sys.executable, "-c", STANDBY_CODE, broker, group, topic]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as crashed:
            assert crashed.stdout.readline()
            crashed.kill()
        with closing(LeaderElection(client_factory, group, topic)) as standby:
            time.sleep(LEASE_SECONDS + 1.5)
            assert (leader.term, standby.term) == (term, None)
            leader.close()
            assert wait_until(lambda: standby.term) == 1
