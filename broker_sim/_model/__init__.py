"""The state of a simulated cluster and the rules by which it changes, with no I/O.

Each object below owns those that are indented under it:

    Cluster                 all topics and logs, which every broker shares      cluster.py
      Topic                 one scalable topic
        Lineage             its segments, with their parents and children       lineage.py
        Group               the controller's view of one subscription           controller.py
      SchemaRegistry        each topic's versions of its schema                 schemas/
      Coordinator           the transactions, and how each has ended            coordinator.py
      Log                   one segment, or one partition of a classic topic    log.py
        Exclusivity         which producers it admits                           exclusivity.py
        Storage             the sends that are being written                    storage.py
        Ledgers             the stored entries                                  ledgers.py
        PolicyMonitor       expiry and the backlog quota                        monitor.py
        Cursor              one subscription on this log                        cursor.py
          AckState          what it has acknowledged                            acks.py
          PendingAcks       its acks in transactions that have not ended        pending_acks.py
          Dispatcher        which consumer is sent which entry                  dispatchers.py

Every call is synchronous and runs on the simulator's own thread, so nothing here needs a lock. Time
and randomness come from the `Environment`, which is what lets a seed repeat a run.

The model shares no routing or lineage code with the client, so that it cannot mirror the client's
mistakes.
"""
