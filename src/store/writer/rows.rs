//! The commands for a [`Difference`]: its rows, their lists and entries, and the dead letters.

use redis::cmd;

use super::difference::Difference;
use super::present;
use crate::error::Result;
use crate::store::connection::transaction::Transaction;
use crate::store::reader::PAGE;
use crate::store::{Change, Scrutiny, Written};

/// A command takes no more rows once it has so many bytes of them.
const COMMAND_BYTES: usize = 64 << 10;

impl Difference<'_> {
    pub async fn write(&self, transaction: &mut Transaction<'_>) -> Result<Written> {
        let Change { space, dead_letters, milestone, scrutiny, .. } = self.change;
        self.names.write(space, transaction).await?;
        let [listed, forgotten] = present::list_commands(self.change);
        let is_staged = !listed.is_empty();
        for command in listed {
            transaction.push_typed(space.present.as_bytes(), command).await?;
        }
        if is_staged {
            transaction.end_stage();
        }
        let bytes = self.write_in_bulk(transaction).await?;
        self.write_key_by_key(transaction).await?;
        for command in forgotten {
            transaction.push_typed(space.present.as_bytes(), command).await?;
        }
        if *scrutiny != Scrutiny::Trust && milestone.is_some() && space.stem.is_some() {
            // What an earlier fill or format has left.
            let other_list = if space.is_on_demand { &space.index } else { &space.present };
            let copies = (!space.has_copies).then_some(&space.copies);
            transaction.push(cmd("UNLINK").arg(other_list).arg(copies).take()).await?;
        }
        for key in &self.persist {
            transaction.push(cmd("PERSIST").arg(key).take()).await?;
        }
        self.entries.write(transaction).await?;
        for (id, reason) in dead_letters {
            let mut command = cmd(if reason.is_some() { "HSET" } else { "HDEL" });
            command.arg(&space.dead_letters).arg(id).arg(reason);
            transaction.push_typed(space.dead_letters.as_bytes(), command).await?;
        }
        if self.change.is_drop() {
            transaction.push(cmd("UNLINK").arg(space.lists()).arg(&space.dead_letters).take()).await?;
        }
        Ok(Written { rows: self.rows.len() as u64, bytes, mended: self.mended })
    }

    /// The rows' JSON and their index entries, many to a command. Gives the length of that JSON.
    async fn write_in_bulk(&self, transaction: &mut Transaction<'_>) -> Result<u64> {
        let (space, mut scratch, mut total) = (&self.change.space, Vec::new(), 0);
        let is_set_in_bulk = space.has_copies || !space.is_on_demand;
        for (exists, on_keys, on_fields, on_index) in
            [(true, "MSET", "HSET", "SADD"), (false, "UNLINK", "HDEL", "SREM")]
        {
            let rows = Vec::from_iter(self.rows.iter().map(|&(row, _)| row).filter(|row| row.exists() == exists));
            let mut rows = rows.into_iter().peekable();
            while rows.peek().is_some() {
                let mut values = space.row_command(on_keys, on_fields);
                let mut index = cmd(on_index).arg(&space.index).take();
                let (mut count, mut keys, mut bytes) = (0, 0, 0);
                while let Some(row) = rows.next_if(|_| count < PAGE && bytes < COMMAND_BYTES) {
                    if exists && is_set_in_bulk || !exists && space.may_delete_by_id(row.id) {
                        space.push_key(&mut values, row.id, &mut scratch);
                        values.arg(exists.then_some(row.json));
                        keys += 1;
                    }
                    index.arg(row.id);
                    (count, bytes) = (count + 1, bytes + row.json.len());
                }
                total += bytes as u64;
                if keys > 0 {
                    transaction.push_typed(space.json_hash().unwrap_or_default().as_bytes(), values).await?;
                }
                if !space.is_id_list_a_hash() {
                    transaction.push_typed(space.index.as_bytes(), index).await?;
                }
            }
        }
        Ok(total)
    }

    /// The keys that expire or are hashes, which no command can write several of.
    async fn write_key_by_key(&self, transaction: &mut Transaction<'_>) -> Result<()> {
        let space = &self.change.space;
        for &(row, _) in self.rows.iter().take_while(|_| space.has_copies || space.is_on_demand) {
            let commands = match (row.exists(), space.is_on_demand) {
                (true, true) => present::row_commands(self.change, row),
                _ if space.has_copies => space.key_commands(row, space.ttl_milliseconds()),
                _ => Vec::new(),
            };
            for command in commands {
                transaction.push(command).await?;
            }
        }
        Ok(())
    }
}
