//! Writes a profile in the Trace Event format, which Perfetto opens.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use serde_json::json;
use sinter_runtime::KernelTime;

/// Each phase is a process and each device a thread. Launches lie end to end in the order in which
/// they ran, so the time between them is left out.
pub fn write(file: impl Write, phases: &[(&str, &[KernelTime])]) -> io::Result<()> {
    let mut output = BufWriter::new(file);
    let mut separator = "";
    write!(output, "{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[")?;
    let mut emit = |event| write!(output, "{}\n{event}", std::mem::replace(&mut separator, ","));
    let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
    let mut phase_start = Duration::ZERO;
    for (process, (phase, kernels)) in (1..).zip(phases) {
        emit(json!({ "ph": "M", "name": "process_name", "pid": process, "args": { "name": phase } }))?;
        let mut devices: Vec<&String> = kernels.iter().map(|kernel| &kernel.device).collect();
        devices.sort();
        devices.dedup();
        for (thread, device) in (1000 * process..).zip(devices) {
            emit(
                json!({ "ph": "M", "name": "thread_name", "pid": process, "tid": thread, "args": { "name": device } }),
            )?;
            for kernel in kernels.iter().filter(|kernel| kernel.device == *device) {
                for launch in &kernel.launches {
                    let [start, length] =
                        [phase_start + launch.start, launch.end - launch.start].map(microseconds);
                    emit(
                        json!({ "ph": "X", "name": kernel.kernel, "pid": process, "tid": thread, "ts": start, "dur": length }),
                    )?;
                }
            }
        }
        phase_start += kernels.iter().map(|kernel| kernel.total).sum();
    }
    writeln!(output, "\n]}}")?;
    output.flush()
}

#[test]
fn launches_keep_their_order_within_and_across_phases() {
    let time = |device: &str, kernel: &str, spans: &[(u64, u64)]| {
        let launches: Vec<_> = spans
            .iter()
            .map(|&(start, end)| Duration::from_micros(start)..Duration::from_micros(end))
            .collect();
        let mut time = KernelTime::default();
        time.total = launches.iter().map(|span| span.end - span.start).sum();
        (time.device, time.kernel, time.launches) = (device.into(), kernel.into(), launches);
        time
    };
    let prefill = [time("CUDA0", "a\"", &[(0, 2), (3, 7)]), time("CPU", "b", &[(2, 3)])];
    let mut bytes = Vec::new();
    write(&mut bytes, &[("prefill", &prefill), ("decode", &[time("CPU", "b", &[(0, 5)])])]).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&bytes).unwrap();
    let launches = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    let launches: Vec<_> =
        launches.map(|event| ["name", "tid", "ts", "dur"].map(|key| &event[key])).collect();
    let expected = json!([
        ["b", 1000, 2.0, 1.0],
        ["a\"", 1001, 0.0, 2.0],
        ["a\"", 1001, 3.0, 4.0],
        ["b", 2000, 7.0, 5.0]
    ]);
    assert_eq!(json!(launches), expected);
}
