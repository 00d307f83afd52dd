"""One measured process of `sdk.py`: `sdk_subject.py SUBJECT URL RUNS` prints its metrics as JSON.

RUNS is a number of standard runs, or a pickle file that holds the steps of each run.

Nothing that an SDK imports is loaded before the clock starts, so the first step has literal values.
"""

import sys
import time

FIRST_STEP = {"name": "plan", "kind": "llm", "input_payload": {"text": "hello"}, "output_payload": {"ok": 1}}


def set_up_aether_log_step(url):
    import aether

    def record_run(steps):
        with aether.run("standard", "bench"):
            for step in steps:
                aether.log_step(**step)

    return record_run, lambda: aether.flush(600)


def set_up_aether_step(url):
    import aether

    def record_run(steps):
        with aether.run("standard", "bench"):
            for step in steps:
                output = step.pop("output_payload")
                with aether.step(**step) as timed_step:
                    timed_step.set(output_payload=output)

    return record_run, lambda: aether.flush(600)


def set_up_opentelemetry(url):
    from json import dumps

    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    # The default queue would drop spans, which would understate the cost of sending them.
    exporter = OTLPSpanExporter(f"{url}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=1_000_000))
    tracer = provider.get_tracer("bench")

    def record_run(steps):
        with tracer.start_as_current_span("standard"):
            for step in steps:
                name, output = step.pop("name"), step.pop("output_payload")
                step["input_payload"] = dumps(step["input_payload"])
                if "function_calls" in step:
                    step["function_calls"] = dumps(step["function_calls"])
                with tracer.start_as_current_span(name, attributes=step) as span:
                    span.set_attribute("output_payload", dumps(output))

    return record_run, provider.force_flush


SET_UP_FUNCTIONS = {
    "aether_log_step": set_up_aether_log_step,
    "aether_step": set_up_aether_step,
    "opentelemetry": set_up_opentelemetry,
}


def main(subject, url, run_source):
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    record_run, flush = SET_UP_FUNCTIONS[subject](url)
    record_run([FIRST_STEP])
    first_step_seconds = time.perf_counter() - start_time
    flush()
    startup_cpu = time.process_time() - start_cpu_time

    import json
    import pickle
    from pathlib import Path

    from standard_run import make_standard_steps

    if run_source.isdecimal():
        runs = [make_standard_steps(n) for n in range(int(run_source))]
    else:
        warm_up_steps, *runs = pickle.loads(Path(run_source).read_bytes())
        record_run(warm_up_steps)
        flush()
    caller_cpu, total_cpu = time.thread_time(), time.process_time()
    for steps in runs:
        record_run(steps)
    caller_cpu = time.thread_time() - caller_cpu
    flush()
    total_cpu = time.process_time() - total_cpu
    microseconds_per_step_factor = 1e6 / sum(map(len, runs))
    metrics = {
        "caller CPU, µs per step": caller_cpu * microseconds_per_step_factor,
        "total CPU, µs per step": total_cpu * microseconds_per_step_factor,
        "import to first step, ms": first_step_seconds * 1e3,
        "CPU to first delivery, ms": startup_cpu * 1e3,
    }
    print(json.dumps(metrics))


if __name__ == "__main__":
    main(*sys.argv[1:])
