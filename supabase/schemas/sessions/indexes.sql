-- Indexes for listing sessions. A run without a session_id is in none of them.

create index session_runs_by_start on aether.runs (workflow, started_at, session_id) include (user_id)
where session_id is not null;
create index runs_by_session on aether.runs (workflow, session_id, started_at) where session_id is not null;
create index session_runs_by_user on aether.runs (workflow, user_id, started_at, session_id)
where session_id is not null and user_id is not null;
