-- Quotes of many tenants, and three read models of them. docs/read-models.md walks through it.
-- It needs the registry, which `walcache run` creates.

CREATE TABLE quote (
    id         integer PRIMARY KEY,
    tenant_id  text NOT NULL,
    customer   text NOT NULL,
    stage      text NOT NULL DEFAULT 'open',
    approver   text,
    updated_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE quote_line (
    id       integer PRIMARY KEY,
    quote_id integer NOT NULL REFERENCES quote ON DELETE CASCADE,
    item     text NOT NULL,
    amount   numeric(12, 2) NOT NULL
);
CREATE INDEX ON quote_line (quote_id);

INSERT INTO quote VALUES
    (1, 'acme',   'Harbour Cranes', 'open',    'sales-lead', '2026-03-01 09:00+00'),
    (2, 'acme',   'Valley Mills',   'open',    'finance',    '2026-03-02 09:00+00'),
    (3, 'acme',   'Valley Mills',   'settled', NULL,         '2026-03-03 09:00+00'),
    (4, 'globex', 'North Foundry',  'open',    'finance',    '2026-03-04 09:00+00');
INSERT INTO quote_line VALUES (1, 1, 'Winch', 1200), (2, 1, 'Cable', 300), (3, 2, 'Belt', 80), (4, 4, 'Ladle', 950);

-- A summary with its lines. It also deletes the application's own rendering of the quote.
INSERT INTO kv_cache_table (table_name, status, cache_name, alias, invalidates, query_source) VALUES
('quote', 'published', 'summary_v1', 'summary', 'quote:summary:{tenant_id}:{id}', $$
    SELECT q.id, q.tenant_id, q.customer, q.stage, sum(l.amount) AS total,
           json_agg(json_build_object('item', l.item, 'amount', l.amount) ORDER BY l.id)
               FILTER (WHERE l.id IS NOT NULL) AS lines
    FROM quote q LEFT JOIN quote_line l ON l.quote_id = q.id GROUP BY q.id $$);

-- What each approver of each tenant has to look at.
INSERT INTO kv_cache_table (table_name, status, cache_name, format, lookups, query_source) VALUES
('quote', 'published', 'worklist', 'hash', 'tenant_id, approver', $$
    SELECT id, tenant_id, customer, approver FROM quote WHERE stage = 'open' $$);

-- Quotes by their last change.
INSERT INTO kv_cache_table (table_name, status, cache_name, lookups, sorted_by, query_source) VALUES
('quote', 'published', 'recent', 'tenant_id, stage', 'updated_at', $$
    SELECT id, tenant_id, stage, updated_at FROM quote $$);
