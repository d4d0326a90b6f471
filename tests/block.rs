//! The native target's admin commands, logs and events.

use flashweave_fabric::host::Data;
use flashweave_nvme::fabrics::{DISCOVERY_NQN, Property, property};
use flashweave_nvme::identify::{self, cns};
use flashweave_nvme::log::{self, Effects, ErrorEntry, Event, Health};
use flashweave_nvme::tcp::kind;
use flashweave_nvme::{Command, Status, admin, fabrics, feature, io};

use crate::support::raw::{Queue, set_cc};
use crate::support::*;
use crate::target::one_target;

fn abort(queue_id: u32, cid: u32) -> Command {
    command(admin::ABORT, 0, queue_id | cid << 16, 0)
}

#[test]
fn exactly_the_commands_that_are_advertised_are_known() {
    let (_lab, export) = one_target();
    on_host(async move |host| {
        let (controller, _) = export.connect_as(&host, 1).await.unwrap();
        let effects: Effects = log_page(&controller, log::EFFECTS).await;
        for (queue, table) in
            [(controller.admin_queue(), effects.admin), (controller.io_queue(), effects.io)]
        {
            for opcode in (0..=255).filter(|&opcode| opcode != fabrics::OPCODE) {
                // This one is known, and would wait for ever.
                let waits = std::ptr::eq(queue, controller.admin_queue())
                    && opcode == admin::ASYNC_EVENT_REQUEST;
                let is_known = waits
                    || status(queue.execute(Command::new(opcode, 1), Data::None).await)
                        != Status::INVALID_OPCODE;
                assert_eq!(
                    is_known,
                    table[usize::from(opcode)].get() & Effects::SUPPORTED != 0,
                    "opcode {opcode:#x}"
                );
            }
        }
        let info: identify::Controller = identify(&controller, cns::CONTROLLER, 0).await;
        let optional = [
            (0, io::COMPARE),
            (1, 0x04),
            (2, io::DATASET_MANAGEMENT),
            (3, io::WRITE_ZEROES),
            (5, io::RESERVATION_REPORT),
            (7, 0x0c),
        ];
        for (bit, opcode) in optional {
            assert_eq!(
                info.oncs.get() >> bit & 1,
                effects.io[usize::from(opcode)].get() as u16 & 1,
                "ONCS bit {bit}"
            );
        }
        assert_eq!((info.oacs.get(), info.fuses.get()), (0, 0));
    });
}

#[test]
fn what_is_not_supported_gets_its_own_status() {
    let (_lab, export) = one_target();
    let mut queue = Queue::admin(&export, 0);
    let set = |id: u8, value| command(admin::SET_FEATURES, 0, id.into(), value);
    for (command, len, expected) in [
        (command(admin::GET_LOG_PAGE, 0, 0x0c, 0), 4, Status::INVALID_LOG_PAGE),
        (command(admin::GET_LOG_PAGE, 0, log::DISCOVERY.into(), 0), 4, Status::INVALID_LOG_PAGE),
        (command(admin::GET_LOG_PAGE, 2, log::HEALTH.into(), 0), 4, Status::INVALID_NAMESPACE),
        (command(admin::IDENTIFY, 0, 0x10, 0), 4096, Status::INVALID_FIELD),
        (command(admin::IDENTIFY, 0, cns::NAMESPACE.into(), 0), 4096, Status::INVALID_NAMESPACE),
        (command(admin::GET_FEATURES, 0, 0x0e, 0), 0, Status::INVALID_FIELD),
        (set(feature::VOLATILE_WRITE_CACHE, 0), 0, Status::FEATURE_NOT_CHANGEABLE),
        (set(feature::NUMBER_OF_QUEUES, u32::MAX), 0, Status::INVALID_FIELD),
        (
            command(admin::SET_FEATURES, 0, u32::from(feature::KEEP_ALIVE_TIMER) | 1 << 31, 0),
            0,
            Status::FEATURE_NOT_SAVEABLE,
        ),
        (
            Command { flags: Command::USES_SGL | 1, ..Command::new(admin::KEEP_ALIVE, 0) },
            0,
            Status::INVALID_FIELD,
        ),
        (Property::command(0x20, Some(0x4e56_4d65)), 0, Status::INVALID_FIELD),
    ] {
        assert_eq!(queue.run(command, len).outcome(), Err(expected), "{command:?}");
    }
}

#[test]
fn the_logs_count_io_and_remember_errors() {
    let (_lab, export) = one_target();
    on_host(async move |host| {
        let attached = export.connect_as(&host, 1).await.unwrap();
        write(&attached, 0, &[1; 2 * MIB]).await.unwrap();
        read(&attached, 0, 4096).await;
        for block in 0..20 {
            assert_eq!(
                status(write(&attached, 64 * MIB + block * 4096, &[0; 4096]).await),
                Status::LBA_OUT_OF_RANGE
            );
        }
        let health: Health = log_page(&attached.0, log::HEALTH).await;
        let counts = [
            health.write_commands,
            health.units_written,
            health.read_commands,
            health.units_read,
            health.error_entries,
        ];
        assert_eq!(counts.map(|count| count.get()), [2, 5, 1, 1, 20]);
        let errors: [ErrorEntry; 16] = log_page(&attached.0, log::ERROR).await;
        for (age, entry) in (0..).zip(errors) {
            assert_eq!((entry.count.get(), entry.lba.get()), (20 - age, 16384 + 19 - age));
            assert_eq!(
                (entry.sq_id.get(), entry.nsid.get(), Status::from_wire(entry.status.get())),
                (1, 1, Status::LBA_OUT_OF_RANGE)
            );
        }
    });
}

#[test]
fn abort_ends_a_command_that_has_not_started_and_no_other() {
    let (lab, export) = one_target();
    lab.reconfigure("t1", "buffer_memory = '2MiB'");
    let mut admin = Queue::admin(&export, 0);
    let mut io = admin.io(&export);
    // The first write takes all that one connection may have, and the second waits for that.
    (1..=2).for_each(|cid| io.send(cid, Command::for_blocks(io::WRITE, 1, 0, 256), MIB));
    assert_eq!(io.next_pdu().unwrap()[0], kind::R2T);
    io.run(Command::new(io::FLUSH, 1), 0).outcome().unwrap();
    for (queue_id, cid, not_aborted) in [(1, 1, 1), (1, 77, 1), (5, 2, 1), (1, 2, 0)] {
        assert_eq!(admin.run(abort(queue_id, cid), 0).outcome(), Ok(not_aborted));
    }
    let aborted = io.response();
    assert_eq!((aborted.cid.get(), aborted.outcome()), (2, Err(Status::ABORT_REQUESTED)));

    admin.send(5, Command::new(admin::ASYNC_EVENT_REQUEST, 0), 0);
    admin.send(6, abort(0, 5), 0);
    let answers = [admin.response(), admin.response()].map(|it| (it.cid.get(), it.outcome()));
    assert_eq!(answers, [(5, Err(Status::ABORT_REQUESTED)), (6, Ok(0))]);
}

#[test]
fn a_reset_ends_the_io_queues_and_the_event_requests() {
    let (_lab, export) = one_target();
    let mut admin = Queue::admin(&export, 0);
    for _ in 0..2 {
        let mut io = admin.io(&export);
        (1..=4).for_each(|cid| admin.send(cid, Command::new(admin::ASYNC_EVENT_REQUEST, 0), 0));
        assert_eq!(
            admin.run(Command::new(admin::ASYNC_EVENT_REQUEST, 0), 0).outcome(),
            Err(Status::ASYNC_EVENT_LIMIT)
        );
        admin.run(set_cc(0), 0).outcome().unwrap();
        assert_eq!(io.next_pdu(), None);
        wait_until("it is not ready", || {
            admin.run(Property::command(property::CSTS, None), 0).outcome() == Ok(0)
        });
        assert_eq!(
            admin.run(Command::new(admin::KEEP_ALIVE, 0), 0).outcome(),
            Err(Status::SEQUENCE_ERROR)
        );
        admin.run(set_cc(property::CC_ENABLE), 0).outcome().unwrap();
    }
}

#[test]
fn an_event_is_reported_if_enabled_and_then_not_until_its_log_is_read() {
    let (lab, export) = one_target();
    let mut queue = Queue::admin(&Export { nqn: DISCOVERY_NQN.into(), ..export }, 0);
    // Any event would have come before the answer to a later command.
    let change_unnoticed = |queue: &mut Queue, name| {
        Export::create(&lab, name, "--size 1MiB --allow-any-host");
        queue.run(Command::new(admin::KEEP_ALIVE, 0), 0).outcome().unwrap();
    };
    (1..=3).for_each(|cid| queue.send(cid, Command::new(admin::ASYNC_EVENT_REQUEST, 0), 0));
    change_unnoticed(&mut queue, "disabled");
    queue
        .run(command(admin::SET_FEATURES, 0, feature::ASYNC_EVENT_CONFIGURATION.into(), 1 << 31), 0)
        .outcome()
        .unwrap();
    let mut generations = Vec::new();
    for [noticed, masked] in [["b", "c"], ["d", "e"]] {
        Export::create(&lab, noticed, "--size 1MiB --allow-any-host");
        assert_eq!(queue.response().outcome(), Ok(Event::DiscoveryChanged.result().into()));
        change_unnoticed(&mut queue, masked);
        queue
            .run(command(admin::GET_LOG_PAGE, 0, u32::from(log::DISCOVERY) | 1 << 16, 0), 8)
            .outcome()
            .unwrap();
        generations.push(queue.data[0]);
    }
    assert_eq!(generations[1], generations[0] + 2);
}

#[test]
fn a_queue_can_be_connected_again_as_soon_as_it_is_closed() {
    let (lab, export) = one_target();
    lab.reconfigure("t1", "reactors = 3");
    let admin = Queue::admin(&export, 0);
    for _ in 0..100 {
        // The flush keeps the old queue alive for a moment.
        admin.io(&export).send(1, Command::new(io::FLUSH, 1), 0);
    }
}

#[test]
fn a_namespace_shows_when_it_is_not_served_and_can_be_deleted_with_its_memory_drive_gone() {
    let lab = Lab::start("--targets 1 --meta 1 --drive memory --drive-size 64MiB");
    let state = || lab.json("namespace show a")["state"].clone();
    Export::create(&lab, "a", "--size 8MiB --allow-any-host");
    assert_eq!(state(), "up");
    lab.kill(&["t1"]);
    lab.fails("namespace grow a --size 9MiB --timeout 1s", &["the change is recorded"]);
    assert_eq!(state(), "down");
    lab.run("up");
    assert!(state() == "down" && !lab.status().healthy);
    lab.run("namespace delete a");
    assert!(lab.status().healthy);
    Export::create(&lab, "a", "--size 8MiB --allow-any-host");
}
