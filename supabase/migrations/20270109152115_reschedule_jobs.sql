select aether.schedule_jobs();
