-- Gives up the lease.
update {{schema}}.state set holder = null, until = 'epoch' where holder = {{node}}
