#!/usr/bin/env bash
# Usage: unshare --net --mount --uts bash network.sh SLOTS SLOW PROGRAM [ARGUMENT...]
#
# Runs PROGRAM under mpirun on hosts n0, n1 and so on, with the ranks in SLOTS, such as 2,1,1. Each host has its own
# name and network namespace, and a cable to a switch. Cables carry 400 Mbit/s. If SLOW is a host, its cable carries a
# fifth. If it is `trunk`, the hosts from n2 on have a second switch, and the cable between the two carries a twentieth.
# All of it lies inside the caller's namespaces, and ends with them.
set -euo pipefail
slots=$1 slow=$2 index=0 hosts=()
shift 2

mount --types tmpfs none /run
ip link add switch type bridge
ip link set switch up
if [[ $slow == trunk ]]; then
    ip link add switch2 type bridge
    ip link set switch2 up
    ip link add trunk type veth peer name trunk2
    for end in "" 2; do
        ip link set "trunk$end" master "switch$end" up
        tc qdisc add dev "trunk$end" root tbf rate 20mbit burst 64kb limit 8mb
    done
fi
for count in ${slots//,/ }; do
    host=n$index rate=400mbit switch=switch
    [[ $slow != trunk ]] || ((index < 2)) || switch=switch2
    [[ $host != "$slow" ]] || rate=80mbit
    ip netns add "$host"
    ip link add "to-$host" type veth peer name cable netns "$host"
    ip link set "to-$host" master "$switch" up
    ip -netns "$host" address add "10.0.0.$((index + 1))/24" dev cable
    ip -netns "$host" link set cable up
    ip -netns "$host" link set lo up
    tc qdisc add dev "to-$host" root tbf rate "$rate" burst 64kb limit 8mb
    tc -netns "$host" qdisc add dev cable root tbf rate "$rate" burst 64kb limit 8mb
    echo "10.0.0.$((index + 1)) $host" >>hosts
    hosts+=("$host:$count") index=$((index + 1))
done
# A cable takes up to a second to carry anything.
for host in "${hosts[@]%:*}"; do
    until ip -netns "$host" link show cable | grep --quiet 'state UP' &&
        bridge link show dev "to-$host" | grep --quiet 'state forwarding'; do sleep 0.1; done
done
while bridge link show | grep --invert-match 'state forwarding' >/dev/null; do sleep 0.1; done
echo "127.0.0.1 localhost" >>hosts
mount --bind hosts /etc/hosts

# What mpirun takes for ssh.
cat >enter <<'END'
#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
END
chmod +x enter
export OMPI_MCA_plm_rsh_agent=$PWD/enter OMPI_MCA_plm_rsh_no_tree_spawn=1 OMPI_MCA_mpi_yield_when_idle=1
export OMPI_MCA_orte_leave_session_attached=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader,tcp
# No exec: the switch lasts only while a process is in its namespace.
./enter n0 mpirun --host "$(IFS=, && echo "${hosts[*]}")" --bind-to none "${@@Q}"
