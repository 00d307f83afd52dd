-- Invokes the function each minute to deliver webhooks and assemble traces. Run it once in Supabase's
-- SQL editor, with your function's URL and the username and password of an admin key.

create extension if not exists pg_net with schema extensions;

select vault.create_secret('https://YOUR-PROJECT.vercel.app', 'aether_url');
select vault.create_secret('USERNAME:PASSWORD', 'aether_key');

select cron.schedule('aether-wake', '* * * * *', $$
    select net.http_post(
        url := address.decrypted_secret || '/jobs/run',
        headers := jsonb_build_object(
            'Content-Type', 'application/json',
            -- encode inserts line breaks, which are invalid in a header
            'Authorization', 'Basic ' || translate(encode(convert_to(key.decrypted_secret, 'utf8'), 'base64'), E'\n', '')
        ),
        timeout_milliseconds := 30000
    )
    from vault.decrypted_secrets as address, vault.decrypted_secrets as key
    where address.name = 'aether_url' and key.name = 'aether_key'
$$);
